"""The code in an exported tagger's model card.

The pipeline can group pieces into words itself, but with a BPE or SentencePiece tokenizer it goes by spaces alone, and
gives "Paris." for "Paris". It also joins neighbours that have one plain tag. So the card asks it only for the pieces.
"""

from recipes.tagging.schemes import Scheme
from recipes.tagging.sentences import WORD_PATTERNS, SplitOn
from recipes.tagging.windows import WordPiece

_TAG_WORDS = '''
import unicodedata

import regex
from transformers import pipeline

tagger = pipeline("token-classification", model=NAME, ignore_labels=[])
WORD = r"{pattern}"


def tag_words(text):
    """The tag of each word's (start, end), for a text that fits the model in one pass."""
    spaced = ""  # the model reads words with a space between each two
    word_at = []  # for each character of that
    for word in regex.finditer(WORD, text):
        part = (" " if spaced else "") + unicodedata.normalize("NFC", word[0])
        spaced += part
        word_at += [word.span()] * len(part)
    if not spaced:
        return {{}}
    tags = {{}}
    for piece in tagger(spaced):
        {keep_tag}  # a word's {word_piece} piece decides
    return tags
'''
_KEEP_TAG = {
    "first": 'tags.setdefault(word_at[piece["start"]], piece["entity"])',
    "last": 'tags[word_at[piece["start"]]] = piece["entity"]',
}
_PREDICT_ENTITIES = """

def predict(text):
    spans = []
    previous = "O"
    for (start, end), tag in tag_words(text).items():
        if tag.startswith("I-") and tag[2:] == previous[2:]:
            start = spans.pop()["start"]
        if tag != "O":
            spans.append({"start": start, "end": end, "text": text[start:end], "label": tag[2:]})
        previous = tag
    return spans
"""
_PREDICT_PLAIN_TAGS = """

def predict(text):
    spans = []
    for (start, end), tag in tag_words(text).items():
        if tag != "O":
            spans.append({"start": start, "end": end, "text": text[start:end], "label": tag})
    return spans
"""


def pipeline_code(scheme: Scheme, split_on: SplitOn, word_piece: WordPiece) -> str:
    tag_words = _TAG_WORDS.format(
        pattern=WORD_PATTERNS[split_on], keep_tag=_KEEP_TAG[word_piece], word_piece=word_piece
    )
    if scheme == "plain":
        return tag_words + _PREDICT_PLAIN_TAGS
    return tag_words + _PREDICT_ENTITIES
