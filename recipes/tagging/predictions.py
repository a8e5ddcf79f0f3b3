"""From a text's logits to its row of predictions."""

from torch import Tensor

from recipes.tagging.schemes import Entity, entities_of, tags_of
from recipes.tagging.sentences import Sentence, Span
from recipes.tagging.tag_set import TagSet
from utils.types import JsonObject


def prediction_row(sentence: Sentence, logits: Tensor, tag_set: TagSet) -> JsonObject:
    """`logits` are [words, outputs].

    Each word takes its likeliest output, and those are grouped into entities just as transformers' pipeline does.
    The tags are then written from the entities, so their sequence is always a valid one.
    """
    best = logits.argmax(1)
    probabilities = logits.softmax(1).amax(1).tolist()
    names = [tag_set.output_names[number] for number in best.tolist()]
    entities = entities_of(names, "plain" if tag_set.scheme == "plain" else "bio")

    row: JsonObject = {"text": sentence.text}
    if sentence.is_split:
        row["tokens"] = sentence.words
        row["tags"] = tags_of(entities, len(sentence), tag_set.scheme)
    if sentence.inexact:
        row["label"] = [_json(sentence, span) for span in sentence.spans]
    elif sentence.tags is not None:
        row["label"] = [_span(sentence, entity) for entity in entities_of(sentence.tags, tag_set.scheme)]
    row["prediction"] = []
    for entity in entities:
        score = sum(probabilities[entity.start : entity.end]) / (entity.end - entity.start)
        row["prediction"].append(_span(sentence, entity) | {"score": float(f"{score:.6g}")})
    return row


def _span(sentence: Sentence, entity: Entity) -> JsonObject:
    """By character."""
    start = int(sentence.offsets[entity.start, 0])
    end = int(sentence.offsets[entity.end - 1, 1])
    return _json(sentence, Span(start, end, entity.type))


def _json(sentence: Sentence, span: Span) -> JsonObject:
    return {"start": span.start, "end": span.end, "text": sentence.text[span.start : span.end], "label": span.label}
