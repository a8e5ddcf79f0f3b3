"""The code in an exported tagger's model card."""

from data_loader.tagging.schemes import Scheme
from data_loader.tagging.sentences import WORD_PATTERNS, SplitOn

# With a BPE or SentencePiece tokenizer the pipeline parts words only at spaces, and would give "Paris." for "Paris".
# So the card hands it the words as the model met them in training.
_SETUP = '''
import unicodedata

import regex
from transformers import pipeline

tagger = pipeline("token-classification", model=NAME, aggregation_strategy="{strategy}")
WORD = r"{pattern}"


def predict(text):
    """For a text that fits the model in one pass. The model reads words with a space between each two."""
    spaced = ""
    word_at = []  # for each character of `spaced`
    for word in regex.finditer(WORD, text):
        part = (" " if spaced else "") + unicodedata.normalize("NFC", word[0])
        spaced += part
        word_at += [word] * len(part)
    if not spaced:
        return []
'''
_ENTITIES = """
    spans = []
    for entity in tagger(spaced):
        start, end = word_at[entity["start"]].start(), word_at[entity["end"] - 1].end()
        spans.append({"start": start, "end": end, "text": text[start:end], "label": entity["entity_group"]})
    return spans
"""
# The pipeline would join neighbours that have the same plain tag, so each word takes that of its first piece.
_PLAIN_TAGS = """
    spans = {}
    for piece in tagger(spaced, ignore_labels=[]):
        word = word_at[piece["start"]]
        span = {"start": word.start(), "end": word.end(), "text": word[0], "label": piece["entity"]}
        spans.setdefault(word.start(), span)
    return [span for span in spans.values() if span["label"] != "O"]
"""


def pipeline_code(scheme: Scheme, split_on: SplitOn) -> str:
    if scheme == "plain":
        return _SETUP.format(strategy="none", pattern=WORD_PATTERNS[split_on]) + _PLAIN_TAGS
    return _SETUP.format(strategy="first", pattern=WORD_PATTERNS[split_on]) + _ENTITIES
