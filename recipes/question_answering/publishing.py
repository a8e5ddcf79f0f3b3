"""The tables of the report, and the code in an export's model card."""

import inspect
from statistics import fmean

from recipes.question_answering import spans
from utils.errors import shorten
from utils.publish.sections import Section, Table
from utils.types import JsonObject

MISTAKES_SHOWN = 50

_CARD = '''
import torch
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

{spans}

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForQuestionAnswering.from_pretrained(NAME, dtype=torch.float32)
encoder = QuestionEncoder(tokenizer, max_length={max_length}, overlap={overlap})
chooser = {chooser}


@torch.no_grad()
def predict(question, context):
    """Return the answer as "prediction", or "" if there is none, with its start, end and score."""
    tokenized = encoder.context(context)
    windows = encoder.windows(encoder.question_ids(question), tokenized)
    logits = []
    for window in windows:
        inputs = {{"input_ids": torch.tensor(window.input_ids)[None].long()}}
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        if "token_type_ids" in tokenizer.model_input_names:
            inputs["token_type_ids"] = torch.tensor(window.token_type_ids)[None].long()
        output = model(**inputs)
        logits.append(torch.cat([output.start_logits, output.end_logits]).numpy())
    return chooser.choose(tokenized, windows, logits)
'''


def answering_code(max_length: int, overlap: int, chooser: spans.SpanChooser) -> str:
    """Return code that holds spans.py itself, so that it cannot choose another answer than predict.py does."""
    source = inspect.getsource(spans).split('"""', 2)[2].strip()  # without its docstring
    return _CARD.format(spans=source + "\n", max_length=max_length, overlap=overlap, chooser=chooser)


def answer_tables(predictions: list[JsonObject]) -> list[Section]:
    """Return the scores of the questions with and without an answer, and the mistakes that the model is surest of."""
    kinds = []
    for name, has_answer in {"With an answer": True, "With none": False}.items():
        if rows := [row for row in predictions if bool(row["answers"]) == has_answer]:
            means = [fmean(row[key] for row in rows) for key in ("exact_match", "f1")]
            kinds.append([name, len(rows), *means, sum(not row["prediction"] for row in rows)])

    wrong = sorted((row for row in predictions if not row["exact_match"]), key=lambda row: -row["score"])
    mistakes = [
        [row["question"], _excerpt(row), " | ".join(row["answers"]), row["prediction"], row["score"]]
        for row in wrong[:MISTAKES_SHOWN]
    ]
    note = f"{len(mistakes)} of {len(wrong):,}. All predictions are in predictions.jsonl."
    return [
        Table("Questions", ["Kind", "Count", "Exact match", "F1", "Left unanswered"], kinds),
        Table("Most confident mistakes", ["Question", "Context", "Answers", "Prediction", "Score"], mistakes, note),
    ]


def _excerpt(row: JsonObject) -> str:
    """Return the context from a little before the predicted answer."""
    start = max((row["start"] or 0) - 100, 0)
    return "…" * bool(start) + shorten(row["context"][start:], 300)
