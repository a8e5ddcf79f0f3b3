"""What an infilling run must beat, on its own vocabulary, test sentences and blanks.

Run from the project's folder: python -m benchmarks.infilling_baselines -r RUN
"""

import argparse
import math
import sys
from collections import Counter
from typing import cast

import numpy as np

import data_loader as module_data
from parse_config import ConfigParser
from recipes.infilling.decoding import Fillings
from recipes.infilling.loader import Batch, InfillingLoader, Sentence
from recipes.infilling.scores import InfillingBLEU
from utils.errors import UserError, run_script
from utils.files import to_json

CANDIDATES = 20  # the most frequent tokens are tried as the constant word


def unigram_perplexity(counts: Counter[int], vocabulary: int, rows: list[Sentence]) -> float:
    """With add-one smoothing. It is told each sentence's length, which BLM and InsT must pay for."""
    total = counts.total() + vocabulary
    tokens = [token for row in rows for token in row]
    return math.exp(sum(math.log(total / (counts[t.id] + 1)) for t in tokens) / sum(t.ends_word for t in tokens))


def constant_bleu(batches: list[Batch], word: str) -> float:
    metric, parts = InfillingBLEU(), []
    for data, target in batches:
        output: Fillings = []
        for row in data["hidden"].tolist():
            gaps = [""]
            for hidden in row:
                gaps = [*gaps[:-1], word] if hidden else [*gaps, ""]
            output.append({"end": gaps})
        parts.append(metric.statistics(output, target))
    return metric.score(np.sum(parts, axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-r", "--resume", required=True, help="a checkpoint or run folder")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="override a config value")
    with ConfigParser.from_args(parser, training=False) as config:
        train: InfillingLoader = config.init_obj("data_loader", module_data)
        valid = train.split_validation()
        test = cast(InfillingLoader | None, config.init_test_loader(module_data))
    if valid is None or test is None:
        raise UserError("The run needs both validation and test data.")
    counts = Counter(token.id for index in train.sampler for token in train.dataset.rows[index])
    words = [train.tokenizer.decode([index]).strip() for index, _ in counts.most_common(CANDIDATES)]
    valid_batches = cast(list[Batch], list(valid))
    test_batches = cast(list[Batch], list(test.for_evaluation()))
    best = max(words, key=lambda word: constant_bleu(valid_batches, word))
    vocabulary = len(train.tokenizer) - len(train.non_words)
    scores = {
        "unigram_perplexity": unigram_perplexity(counts, vocabulary, test.dataset.rows),
        "unfilled_bleu": constant_bleu(test_batches, ""),
        "constant_word": best,
        "constant_word_bleu": constant_bleu(test_batches, best),
        "share_blanked": sum(int(data["hidden"].sum()) for data, _ in test_batches) / int(test.dataset.lengths.sum()),
    }
    print(to_json(scores, indent=2))


if __name__ == "__main__":
    sys.exit(run_script(main))
