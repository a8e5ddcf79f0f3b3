"""Metrics on generated text, each by its usual library. They are classes so that a missing one is found early.

The classes are in lower case like the other metrics, as a name is also the logged one.
"""

import re
import unicodedata
from collections.abc import Sequence
from itertools import chain
from types import ModuleType
from typing import TypedDict

import numpy as np
from pydantic import PositiveInt

from base.weighted_score import WeightedScore, mean_score, summed_score
from utils.errors import ConfigError, UserError, require
from utils.pretrained import from_hub
from utils.types import Built

References = Sequence[Sequence[str]]  # for each input, every target that counts as right

# Character ranges of the scripts that are written without spaces.
_HAN = "\u3400-\u9fff\uf900-\ufaff"
_UNSPACED = f"{_HAN}\u3040-\u30ff\u0e00-\u0eff"  # also kana, Thai and Lao


class _Target(TypedDict):
    """What these metrics read of a batch's target."""

    references: References


def _words(text: str) -> list[str]:
    """Split at spaces, and into characters in scripts that are written without them."""
    return re.sub(f"([{_UNSPACED}])", r" \1 ", text).split()


def _words_of_each(texts: Sequence[str]) -> list[list[str]]:
    return [_words(text) for text in texts]


def _first(generated: str | list[str]) -> str:
    """With num_return_sequences, the best beam or the first sample is scored."""
    if isinstance(generated, str):
        return generated
    return generated[0]


class _TextMetric:
    """A subclass defines `of`, which scores all the generated texts at once."""

    method = "predict"  # score what the model's `predict` returns, rather than its logits

    def __call__(self, output: list[str | list[str] | None], target: _Target) -> float:
        rows = [row for row, text in enumerate(output) if text is not None]  # the others were not generated from
        if not rows:
            return float("nan")
        score = self.of([_first(output[row] or "") for row in rows], [target["references"][row] for row in rows])
        if not isinstance(score, WeightedScore):
            return score
        scored = np.array(rows)
        return WeightedScore(lambda weights: score.with_weights(weights[scored]), len(output))

    def of(self, texts: list[str], references: References) -> float:
        raise NotImplementedError

    def need(self, module: str) -> ModuleType:
        """Import a library, or say how to install it."""
        return require(module, "metrics", f"The metric {type(self).__name__}")


class exact_match(_TextMetric):
    """The fraction of texts that equal one of their references."""

    def of(self, texts: list[str], references: References) -> float:
        return mean_score([text in options for text, options in zip(texts, references, strict=True)])


def _by_position(references: References) -> list[list[str | None]]:
    """sacrebleu takes one list for each nth reference, with None where an input has fewer."""
    most = max(map(len, references))
    columns: list[list[str | None]] = [[None] * len(references) for _ in range(most)]
    for row, options in enumerate(references):
        for position, reference in enumerate(options):
            columns[position][row] = reference
    return columns


def _corpus_score(scorer: Built, texts: list[str], references: References) -> float:
    """sacrebleu's corpus_score in its two halves, as its own significance tests take it."""
    statistics = scorer._extract_corpus_statistics(texts, _by_position(references))
    return summed_score(statistics, lambda totals: scorer._compute_score_from_stats(totals.tolist()).score)


class bleu(_TextMetric):
    """From 0 to 100. By default the tokenizer is sacrebleu's usual one, unless the references have few spaces."""

    def __init__(self, tokenize: str | None = None, lowercase: bool = False) -> None:
        self.library = self.need("sacrebleu")
        self.tokenize = tokenize
        self.lowercase = lowercase
        known = self.library.BLEU.TOKENIZERS
        if tokenize and tokenize not in known:
            raise ConfigError(f"metrics: bleu's tokenize is one of {', '.join(known)}.")

    def of(self, texts: list[str], references: References) -> float:
        tokenize = self.tokenize or _bleu_tokenizer(references)
        # `force` silences a warning about text that looks tokenized already.
        scorer = self.library.BLEU(lowercase=self.lowercase, force=True, tokenize=tokenize)

        # If no reference has four tokens, even a perfect match would score 0. Then count only shorter n-grams.
        tokenized = map(scorer.tokenizer, chain.from_iterable(references))
        scorer.effective_order = all(len(reference.split()) < 4 for reference in tokenized)
        return _corpus_score(scorer, texts, references)


def _bleu_tokenizer(references: References) -> str:
    """The name of sacrebleu's tokenizer for the script that the references are in."""
    sample = "".join(options[0] for options in references)
    unspaced = len(re.findall(f"[{_UNSPACED}]", sample))
    han = len(re.findall(f"[{_HAN}]", sample))
    if unspaced < 0.3 * len(sample):
        return "13a"  # the standard one, which splits at spaces and punctuation
    if han > 0.9 * unspaced:
        return "zh"
    return "char"


class chrf(_TextMetric):
    """From 0 to 100. `word_order` 2 is chrF++."""

    def __init__(self, word_order: int = 0) -> None:
        self.scorer = self.need("sacrebleu").CHRF(word_order=word_order)

    def of(self, texts: list[str], references: References) -> float:
        return _corpus_score(self.scorer, texts, references)


class rouge1(_TextMetric):
    """The mean F-measure, each against its best reference."""

    def __init__(self) -> None:
        self.kind = type(self).__name__  # the library's name for this variant is the class's
        library = self.need("rouge_score.rouge_scorer")
        self.scorer = library.RougeScorer([self.kind], tokenizer=self)

    def tokenize(self, text: str) -> list[str]:
        """rouge-score's own rule, except that it would drop every letter outside ASCII."""
        characters = []
        for character in text.lower():
            if unicodedata.category(character)[0] in "LMN":  # letters, combining marks and numbers
                characters.append(character)
            else:
                characters.append(" ")
        return _words("".join(characters))

    def of(self, texts: list[str], references: References) -> float:
        scores = []
        for text, options in zip(texts, references, strict=True):
            best = self.scorer.score_multi(options, text)[self.kind]
            scores.append(best.fmeasure)
        return mean_score(scores)


class rouge2(rouge1):
    """As rouge1, on pairs of words."""


class rougeL(rouge1):
    """As rouge1, on the longest common subsequence."""


class rougeLsum(rouge1):
    """As rougeL, sentence by sentence, which is the ROUGE-L of papers on summarisation."""

    def of(self, texts: list[str], references: References) -> float:
        return super().of(list(map(_in_lines, texts)), [list(map(_in_lines, options)) for options in references])


def _in_lines(text: str) -> str:
    """Return a sentence a line, as rouge-score takes them. A text that has lines is taken to be so already."""
    return text if "\n" in text else re.sub(r"(?<=[.!?])\s+|(?<=[。！？])", "\n", text)


class wer(_TextMetric):
    """Word errors over reference words, each text against the reference that it has the fewest errors from."""

    def __init__(self) -> None:
        self.library = self.need("jiwer")

    def of(self, texts: list[str], references: References) -> float:
        statistics = []
        for text, options in zip(texts, references, strict=True):
            # A tie goes to the first in alphabetical order, so the order of the references does not matter.
            counts = [self._count_errors_and_words(option, text) for option in sorted(options)]
            statistics.append(min(counts, key=lambda pair: pair[0]))
        return summed_score(statistics, lambda totals: totals[0] / max(totals[1], 1))

    def _count_errors_and_words(self, reference: str, text: str) -> tuple[int, int]:
        alignment = self.library.process_words(reference, text)
        missed = alignment.substitutions + alignment.deletions
        return missed + alignment.insertions, missed + alignment.hits


class google_bleu(_TextMetric):
    """Google's variant of BLEU, from 0 to 1."""

    def __init__(self) -> None:
        self.library = self.need("nltk.translate.gleu_score")

    def of(self, texts: list[str], references: References) -> float:
        statistics = []
        for words, options in zip(_words_of_each(texts), references, strict=True):
            # nltk gives the matches as a share of the longer text's n-grams, and sums both over a corpus.
            pairs = []
            for reference in _words_of_each(options):
                longest = max(len(words), len(reference))
                ngrams = sum(max(longest - order + 1, 0) for order in (1, 2, 3, 4))
                pairs.append((self.library.sentence_gleu([reference], words), ngrams))
            share, ngrams = max(pairs, key=lambda pair: (pair[0], pair[1] > 0))
            statistics.append((round(share * ngrams), ngrams))
        return summed_score(statistics, lambda totals: totals[0] / max(totals[1], 1))


class gleu(google_bleu):
    """The name under which older runs have google_bleu."""

    def __init__(self, has_old_rules: bool = False) -> None:
        if not has_old_rules:
            raise ConfigError(
                "metrics: gleu is the name of two scores. For Google's variant of BLEU, write google_bleu. "
                "The GLEU of grammar correction, which also reads the inputs, is not among these metrics."
            )
        super().__init__()


class meteor(_TextMetric):
    """The mean score, each against its best reference. Stems and WordNet's synonyms count as matches."""

    def __init__(self) -> None:
        self.library = self.need("nltk.translate.meteor_score")
        self.wordnet = self.need("nltk.corpus").wordnet
        try:
            self.wordnet.synsets("word")  # nltk looks for the data only on first use
        except LookupError:
            raise UserError("The metric meteor needs WordNet. Get it with: python -m nltk.downloader wordnet") from None

    def of(self, texts: list[str], references: References) -> float:
        scores = []
        for text, options in zip(texts, references, strict=True):
            score = self.library.meteor_score(_words_of_each(options), _words(text), wordnet=self.wordnet)
            scores.append(score)
        return mean_score(scores)


class bertscore(_TextMetric):
    """The mean F1, each against its best reference. `layers` is by default the library's choice for the model."""

    def __init__(self, model: str = "roberta-large", layers: PositiveInt | None = None) -> None:
        library = self.need("bert_score")
        if layers is None and model not in library.utils.model2layers:
            raise ConfigError(f"metrics: bert-score has no usual layer for {model}. Give bertscore the arg layers.")
        with from_hub(model, "the model of bertscore") as source:
            self.need("transformers").AutoConfig.from_pretrained(**source)  # refuses a model with code of its own
            self.scorer = library.BERTScorer(model_type=model, num_layers=layers, device="cpu")

    def of(self, texts: list[str], references: References) -> float:
        # The library crashes on an empty text, so those stay out of the call and count as 0.
        rows = [row for row, text in enumerate(texts) if text]
        scores = np.zeros(len(texts))
        if rows:
            _precision, _recall, f1 = self.scorer.score([texts[row] for row in rows], [references[row] for row in rows])
            scores[rows] = f1.numpy()
        return mean_score(scores)
