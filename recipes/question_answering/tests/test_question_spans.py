"""Windows, offsets, the choice of a span, and the scores."""

import itertools
import random
import unicodedata

import numpy as np
import pytest
import torch

from recipes.question_answering.examples import QuestionExample
from recipes.question_answering.model import AnswerExtractor
from recipes.question_answering.reading import Answer
from recipes.question_answering.scores import SpanCrossEntropy, squad_exact_match, squad_f1
from recipes.question_answering.spans import QuestionEncoder, SpanChooser
from recipes.question_answering.tests.tiny import ARCHITECTURE
from utils.pretrained import UntrainedTokenizer, load_tokenizer, prepare_for_pairs
from utils.text.tokenizers import fit_tokenizer

WORDS = ["Oslo", "naïve", "😀", "東京", "[SEP]", "1,200.5", "don't", "Straße", "x\u0301"]
WORDS += unicodedata.normalize("NFD", "café 서울 Việt").split()
GAPS = [" ", " ", "  ", "\r\n", "\t", "\u00a0"]
PUBLISHED = ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "distilbert/distilgpt2"]
PUBLISHED += ["distilbert/distilbert-base-uncased"]
SLOW = [pytest.mark.exhaustive, pytest.mark.pretrained]


@pytest.fixture(params=["bpe", "wordpiece", *(pytest.param(name, marks=SLOW) for name in PUBLISHED)])
def tokenizer(request):
    if request.param in PUBLISHED:
        found = load_tokenizer(request.param, "tokenizer")
    else:
        found = fit_tokenizer(UntrainedTokenizer(request.param, {"vocab_size": 280}), lambda: [" ".join(WORDS)] * 2)
    prepare_for_pairs(found)
    return found


def random_context(rng, most_words):
    """The text, and the start and end of each word."""
    text, places = rng.choice(["", " ", "\n"]), []
    for word in rng.choices(WORDS, k=rng.randint(1, most_words)):
        places.append((len(text), len(text) + len(word)))
        text += word + rng.choice(GAPS)
    return text, places


def test_one_window_is_the_tokenizer_s_own_pair_and_many_cover_every_token(tokenizer):
    rng = random.Random(0)
    for _ in range(30):
        text, _ = random_context(rng, 40)
        whole = QuestionEncoder(tokenizer, 10_000, 0)
        context = whole.context(text)
        (window,) = whole.windows(whole.question_ids("Oslo naïve"), context)
        pair = tokenizer("Oslo naïve", unicodedata.normalize("NFC", text), return_token_type_ids=True)
        assert window.input_ids.tolist() == pair["input_ids"]
        assert window.token_type_ids.tolist() == pair["token_type_ids"]

        max_length, overlap = rng.randint(14, 40), rng.randint(0, 8)
        encoder = QuestionEncoder(tokenizer, max_length, overlap)
        windows = encoder.windows(encoder.question_ids("Oslo " * rng.choice([1, 99])), context)
        assert (windows[0].tokens.start, windows[-1].tokens.stop) == (0, len(context.ids))
        for before, after in itertools.pairwise(windows):
            assert before.tokens.stop - after.tokens.start == overlap < len(after.tokens)
        for window in windows:
            assert len(window.input_ids) <= max_length
            assert window.input_ids[window.position :][: len(window.tokens)].tolist() == [*context.ids[window.tokens]]


def test_logits_that_point_at_the_labels_give_the_answer_s_very_characters(tokenizer):
    rng = random.Random(1)
    encoder = QuestionEncoder(tokenizer, 64, 32)
    for _ in range(100):
        text, places = random_context(rng, 40)
        first = rng.randrange(len(places))
        start, end = places[first][0], places[first : first + rng.randint(1, 2)][-1][1]
        context, ids = encoder.context(text), encoder.question_ids("Oslo")
        windows = encoder.windows(ids, context)
        example = QuestionExample(None, "Oslo", ids, context, windows, [Answer(text[start:end], start)])
        logits = 9 * torch.nn.functional.one_hot(torch.tensor(example.labels()), 64).numpy()
        chosen = SpanChooser(32, True, 0.0).choose(context, windows, logits)
        assert (chosen["prediction"], chosen["start"], chosen["end"]) == (text[start:end], start, end)


def test_the_choice_is_that_of_an_enumeration():
    words = [f"w{number}" for number in range(20)]
    encoder = QuestionEncoder(fit_tokenizer(UntrainedTokenizer("word", {}), lambda: words * 2), 12, 2)
    rng = np.random.default_rng(0)
    kinds = set()
    for _ in range(200):
        context = encoder.context(" ".join(words[: rng.integers(1, 20)]))
        windows = encoder.windows(encoder.question_ids("w0 w1"), context)
        logits = rng.normal(size=(len(windows), 2, 12))
        longest, may_decline, threshold = rng.integers(1, 9), rng.random() < 0.7, rng.normal(-3)
        score, expected = max(
            (starts[4 + first] + ends[4 + last], " ".join(words[5 * number + first : 5 * number + last + 1]))
            for number, (starts, ends) in enumerate(logits)  # [CLS] w0 w1 [SEP], and then seven words
            for first, last in itertools.combinations_with_replacement(range(min(7, len(context.ids) - 5 * number)), 2)
            if last - first < longest
        )
        if may_decline and logits[:, :, 0].sum(1).min() - score > threshold:
            expected = ""
        assert SpanChooser(longest, may_decline, threshold).choose(context, windows, logits)["prediction"] == expected
        kinds.add(bool(expected))
    assert kinds == {True, False}


def test_the_loss_of_a_padded_batch_is_transformers_own_on_each_row_alone():
    model = AnswerExtractor(architecture=ARCHITECTURE | {"vocab_size": 20})
    lengths, labels = [9, 4, 6], torch.tensor([[3, 7], [0, 0], [5, 5]])
    ids = torch.randint(1, 20, (3, 9), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(9) < torch.tensor(lengths)[:, None]).long()
    loss = SpanCrossEntropy()
    ours = loss(model(ids, mask, ids % 2), labels)["positions"] / loss.count(labels)["positions"]
    alone = [
        model.transformer(row[None, :size], None, row[None, :size] % 2, start_positions=at[:1], end_positions=at[1:])
        for row, size, at in zip(ids, lengths, labels, strict=True)
    ]
    torch.testing.assert_close(ours, sum(output.loss for output in alone) / 3)


@pytest.mark.parametrize(
    ("prediction", "answers", "exact_match", "f1"),
    [
        ("The  U.S. army!", ["navy", "US Army"], 1, 1),
        ("red red fox", ["a red dog", "fox"], 0, 0.5),
        ("", [], 1, 1),
        ("fox", [], 0, 0),
        ("", ["the", "fox"], 0, 0),
    ],
)
def test_squad_s_scores(prediction, answers, exact_match, f1):
    assert (squad_exact_match(prediction, answers), squad_f1(prediction, answers)) == (exact_match, f1)


@pytest.mark.exhaustive
def test_the_scores_are_those_of_torchmetrics():
    squad = pytest.importorskip("torchmetrics.functional.text").squad
    rng = random.Random(0)
    pieces = ["the", "A", "an", "then", "fox", "Fox,", "“fox”", "3.5", "35", "l'été", "a-the", "—"]
    for _ in range(500):
        prediction, *answers = (" ".join([*rng.choices(pieces, k=rng.randint(0, 3)), "x"]) for _ in range(3))
        target = {"id": "1", "answers": {"text": answers, "answer_start": [0, 0]}}
        theirs = squad({"id": "1", "prediction_text": prediction}, target)
        assert 100 * squad_exact_match(prediction, answers) == theirs["exact_match"]
        assert 100 * squad_f1(prediction, answers) == pytest.approx(float(theirs["f1"]), abs=1e-3)
