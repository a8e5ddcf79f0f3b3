"""Metrics on generated text, each by its usual library. They are classes so that a missing one is found early.

The classes are in lower case like the other metrics, as a name is also the logged one.
"""

import re
import unicodedata
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from utils.config.arguments import Positive
from utils.errors import ConfigError, UserError, require
from utils.pretrained import from_hub

References = Sequence[Sequence[str]]

_HAN = "\u3400-\u9fff\uf900-\ufaff"
_UNSPACED = f"{_HAN}\u3040-\u30ff\u0e00-\u0eff"  # also kana, Thai and Lao


def _words(text: str) -> list[str]:
    """Split at spaces, and into characters in scripts that are written without them."""
    return re.sub(f"([{_UNSPACED}])", r" \1 ", text).split()


class _TextMetric:
    method = "predict"

    def __call__(self, output: list[str | None], target: dict[str, Any]) -> float:
        pairs = [pair for pair in zip(output, target["references"], strict=True) if pair[0] is not None]
        return self.of(*map(list, zip(*pairs, strict=True))) if pairs else float("nan")

    def of(self, texts: list[str], references: References) -> float:
        raise NotImplementedError

    def need(self, module: str) -> Any:
        return require(module, "metrics", f"The metric {type(self).__name__}")


class exact_match(_TextMetric):
    def of(self, texts: list[str], references: References) -> float:
        return fmean(text in options for text, options in zip(texts, references, strict=True))


def _by_position(references: References) -> list[list[str | None]]:
    """sacrebleu takes one list for each nth reference, with None where an input has fewer."""
    most = max(map(len, references))
    return [[options[n] if n < len(options) else None for options in references] for n in range(most)]


class bleu(_TextMetric):
    """From 0 to 100. By default the tokenizer is sacrebleu's usual one, unless the references have few spaces."""

    def __init__(self, tokenize: str | None = None, lowercase: bool = False) -> None:
        self.library, self.tokenize, self.lowercase = self.need("sacrebleu"), tokenize, lowercase
        if tokenize and tokenize not in self.library.BLEU.TOKENIZERS:
            raise ConfigError(f"metrics: bleu's tokenize is one of {', '.join(self.library.BLEU.TOKENIZERS)}.")

    def of(self, texts: list[str], references: References) -> float:
        sample = "".join(options[0] for options in references)
        han, unspaced = (len(re.findall(f"[{script}]", sample)) for script in (_HAN, _UNSPACED))
        usual = "13a" if unspaced < 0.3 * len(sample) else "zh" if han > 0.9 * unspaced else "char"
        scorer = self.library.BLEU(self.lowercase, True, self.tokenize or usual)
        # If no reference has four tokens, even a perfect match would score 0.
        scorer.effective_order = all(
            len(scorer.tokenizer(text).split()) < 4 for options in references for text in options
        )
        return scorer.corpus_score(texts, _by_position(references)).score


class chrf(_TextMetric):
    """From 0 to 100. `word_order` 2 is chrF++."""

    def __init__(self, word_order: int = 0) -> None:
        self.scorer = self.need("sacrebleu").CHRF(word_order=word_order)

    def of(self, texts: list[str], references: References) -> float:
        return self.scorer.corpus_score(texts, _by_position(references)).score


class rouge1(_TextMetric):
    """The mean F-measure, each against its best reference."""

    def __init__(self) -> None:
        self.kind = type(self).__name__
        self.scorer = self.need("rouge_score.rouge_scorer").RougeScorer([self.kind], tokenizer=self)

    def tokenize(self, text: str) -> list[str]:
        """rouge-score's own rule, except that it would drop every letter outside ASCII."""
        return _words("".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in text.lower()))

    def of(self, texts: list[str], references: References) -> float:
        pairs = zip(references, texts, strict=True)
        return fmean(self.scorer.score_multi(options, text)[self.kind].fmeasure for options, text in pairs)


class rouge2(rouge1):
    pass


class rougeL(rouge1):
    pass


class wer(_TextMetric):
    """Word errors over reference words, each text against the reference that it has the fewest errors from."""

    def __init__(self) -> None:
        self.library = self.need("jiwer")

    def of(self, texts: list[str], references: References) -> float:
        def errors(reference: str, text: str) -> int:
            found = self.library.process_words(reference, text)
            return found.substitutions + found.deletions + found.insertions

        pairs = zip(texts, references, strict=True)
        return self.library.wer([min((errors(o, text), o) for o in options)[1] for text, options in pairs], texts)


class gleu(_TextMetric):
    def __init__(self) -> None:
        self.library = self.need("nltk.translate.gleu_score")

    def of(self, texts: list[str], references: References) -> float:
        return self.library.corpus_gleu(
            [list(map(_words, options)) for options in references], list(map(_words, texts))
        )


class meteor(_TextMetric):
    def __init__(self) -> None:
        self.library, self.wordnet = self.need("nltk.translate.meteor_score"), self.need("nltk.corpus").wordnet
        try:
            self.wordnet.synsets("word")
        except LookupError:
            raise UserError("The metric meteor needs WordNet. Get it with: python -m nltk.downloader wordnet") from None

    def of(self, texts: list[str], references: References) -> float:
        pairs = zip(references, map(_words, texts), strict=True)
        return fmean(self.library.meteor_score(map(_words, o), words, wordnet=self.wordnet) for o, words in pairs)


class bertscore(_TextMetric):
    """The mean F1, each against its best reference. `layers` is by default the library's choice for the model."""

    def __init__(self, model: str = "roberta-large", layers: Positive | None = None) -> None:
        library = self.need("bert_score")
        if layers is None and model not in library.utils.model2layers:
            raise ConfigError(f"metrics: bert-score has no usual layer for {model}. Give bertscore the arg layers.")
        with from_hub(model, "the model of bertscore") as source:
            self.need("transformers").AutoConfig.from_pretrained(**source)  # refuses a model with code of its own
            self.scorer = library.BERTScorer(model_type=model, num_layers=layers, device="cpu")

    def of(self, texts: list[str], references: References) -> float:
        written = [index for index, text in enumerate(texts) if text]  # the library crashes on an empty one
        if not written:
            return 0.0
        scores = self.scorer.score([texts[index] for index in written], [references[index] for index in written])
        return scores[2].sum().item() / len(texts)
