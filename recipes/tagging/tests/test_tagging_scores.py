"""Schemes, windows, the loss and the metrics, against seqeval and against enumeration."""

import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from seqeval import metrics as seqeval
from seqeval import scheme as strict
from seqeval.metrics.sequence_labeling import get_entities

from recipes.tagging.schemes import Entity, detect_scheme, entities_of, tags_of
from recipes.tagging.scores import TagCrossEntropy, entity_f1, entity_precision, entity_recall, token_accuracy
from recipes.tagging.tests.test_tagging_files import loader_of
from recipes.tagging.tests.tiny import write_lists
from recipes.tagging.windows import WindowCutter
from utils.pretrained import UntrainedTokenizer, load_tokenizer
from utils.tensors import IGNORE
from utils.text.tokenizers import fit_tokenizer

STRICT = {"bio": strict.IOB2, "iob1": strict.IOB1, "bioes": strict.IOBES, "bilou": strict.BILOU}
ENTITIES = [Entity(0, 1, "a"), Entity(1, 4, "a"), Entity(4, 6, "b-c"), Entity(7, 8, "a")]
WRITTEN = {
    "bio": "B-a B-a I-a I-a B-b-c I-b-c O B-a",
    "iob1": "I-a B-a I-a I-a I-b-c I-b-c O I-a",
    "bioes": "S-a B-a I-a E-a B-b-c E-b-c O S-a",
    "bmes": "S-a B-a M-a E-a B-b-c E-b-c O S-a",
    "bilou": "U-a B-a I-a L-a B-b-c L-b-c O U-a",
}


def test_every_short_sequence_is_read_as_conlleval_does():
    tags = ["O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in "ab")]
    for sequence in itertools.product(tags, repeat=4):
        expected = [(start, last + 1, kind) for kind, start, last in get_entities(list(sequence))]
        assert entities_of(sequence, "bioes") == expected


@pytest.mark.parametrize("scheme", WRITTEN)
def test_each_scheme_is_written_read_and_recognised(scheme):
    tags = WRITTEN[scheme].split()
    assert tags_of(ENTITIES, 8, scheme) == tags
    assert entities_of(tags, scheme) == ENTITIES
    assert detect_scheme([tags]) == scheme


def test_slips_bare_prefixes_and_parts_of_speech_are_recognised():
    assert detect_scheme([["B-a"], ["B-a", "I-a"], ["O", "I-a"]]) == "bio"
    assert detect_scheme([["B", "I", "O"]]) == "bio"
    assert tags_of(entities_of(["B", "I", "O"], "bio"), 3, "bio") == ["B", "I", "O"]
    assert detect_scheme([["NN", "-LRB-", "S", "O", "B", "NN-TL"]]) == "plain"


def score(metric_class, loader, batches):
    metric = metric_class(loader.scheme, loader.tag_set.output_names)
    return metric.score(sum(np.array(metric.statistics(logits, batch.target)) for batch, logits in batches))


def random_tags(rng, scheme):
    if scheme == "plain":
        return rng.choices(["NOUN", "VERB", "ADJ"], k=rng.randint(1, 20))
    tags = rng.choices(["O", "B-a", "I-a", "I-a", "B-b", "I-b"], k=rng.randint(1, 20))
    return tags_of(entities_of(tags, "bio"), len(tags), scheme)


@pytest.mark.parametrize("scheme", [*WRITTEN, "io", "plain"])
def test_the_metrics_are_seqeval_s_and_the_tags_are_valid(tmp_path, scheme):
    """With noisy logits, whose likeliest outputs make impossible sequences, and texts of several windows."""
    rng = random.Random(0)
    torch.manual_seed(0)
    true = [random_tags(rng, scheme) for _ in range(40)]
    path = write_lists(tmp_path / "a.jsonl", [[("w", tag) for tag in tags] for tags in true])
    loader = loader_of(
        path, max_length=7, overlap=2, eval_batch_size=3, scheme="io" if scheme == "io" else None
    ).split_validation()
    assert loader.scheme == scheme

    batches, rows = [], {}
    for (batch,) in loader.steps(0):
        right = F.one_hot(batch.target["labels"].clamp(min=0), len(loader.tag_set.output_names))
        logits = 2 * right + torch.randn(right.shape)
        batches.append((batch, logits))
        rows.update(zip(batch.indices, loader.readable(logits, batch), strict=True))
    predicted = [rows[index]["tags"] for index in range(40)]

    accuracy = seqeval.accuracy_score(true, predicted)
    assert 0.5 < accuracy < 0.95
    assert score(token_accuracy, loader, batches) == pytest.approx(accuracy)
    if scheme == "plain":
        assert score(entity_f1, loader, batches) == pytest.approx(accuracy)
        return

    if scheme == "io":  # whose tags cannot show where two predicted entities of one type meet
        return
    if scheme == "bmes":  # seqeval knows it by another letter
        true, predicted = ([[tag.replace("M-", "I-") for tag in tags] for tags in side] for side in (true, predicted))
        scheme = "bioes"

    # seqeval's strict mode passes over any entity that is not validly written. Its IOB1 misses some that are.
    if scheme != "iob1":
        valid = strict.Entities(predicted, STRICT[scheme]).entities
        assert [len(entities) for entities in valid] == [len(rows[index]["prediction"]) for index in range(40)]
    options = {"mode": "strict", "scheme": strict.BILOU} if scheme == "bilou" else {}
    theirs = {
        entity_f1: seqeval.f1_score,
        entity_precision: seqeval.precision_score,
        entity_recall: seqeval.recall_score,
    }
    for ours, function in theirs.items():
        assert score(ours, loader, batches) == pytest.approx(function(true, predicted, **options))


@pytest.mark.parametrize(("name", "expected"), [("uh_ritual", 0.4186), ("spinningbytes.txt", 0.4078)])
def test_the_shared_task_s_submissions_get_their_published_scores(public_data, name, expected):
    loader = loader_of(public_data / "wnut17/emerging.test.annotated", max_length=32, eval_batch_size=200)
    loader = loader.split_validation()
    loader.files.patterns["system"] = str(public_data / "wnut17/submissions" / name)
    system = loader.reader.read("system", [])
    names = loader.tag_set.output_names
    batches = []
    for (batch,) in loader.steps(0):
        outputs = torch.zeros_like(batch.target["gold"])
        given = [names.index(tag) for index in batch.indices for tag in system[index].tags]
        outputs[batch.target["gold"] != IGNORE] = torch.tensor(given)
        batches.append((batch, F.one_hot(outputs, len(names))))
    assert round(score(entity_f1, loader, batches), 4) == expected


def test_the_recall_bias_is_a_shift_of_the_outside_logit():
    logits = torch.randn(2, 4, 3)
    target = {"labels": torch.tensor([[IGNORE, 0, 1, 2], [IGNORE, 0, IGNORE, IGNORE]])}
    loss = TagCrossEntropy(["O", "B-a", "I-a"], recall_bias=1.5)
    lowered = logits - torch.tensor([1.5, 0, 0])
    mean = loss(lowered, target)["words"] / loss.count(target)["words"]
    torch.testing.assert_close(mean, F.cross_entropy(logits.transpose(1, 2), target["labels"]))


def test_every_word_is_labelled_once_at_its_first_piece_with_context():
    tokenizer = fit_tokenizer(UntrainedTokenizer("wordpiece", {"vocab_size": 12}), lambda: ["abc cab bca"])
    rng = random.Random(0)
    for max_length in range(3, 14):
        for overlap in range(max_length - 2):
            words = ["".join(rng.choices("abc", k=rng.choice([0, 1, 1, 2, 3, 15]))) for _ in range(rng.randint(1, 30))]
            windows = WindowCutter(tokenizer, max_length, overlap).cut(words, list(range(len(words))))
            assert max(len(window.input_ids) for window in windows) <= max_length
            ids, labels = (np.concatenate(parts) for parts in zip(*(window[:2] for window in windows), strict=True))
            assert labels[labels != IGNORE].tolist() == list(range(len(words)))
            firsts = tokenizer.convert_ids_to_tokens(ids[labels != IGNORE].tolist())
            assert firsts == [word[:1] or "[UNK]" for word in words]

            lasts = WindowCutter(tokenizer, 20, overlap, "last").cut(words, list(range(len(words))))
            ids = np.concatenate([window.input_ids[window.labels != IGNORE] for window in lasts])
            endings = [token[-1] for token in tokenizer.convert_ids_to_tokens(ids.tolist())]
            assert endings == [(word or "[UNK]")[-1] for word in words]

    # Away from the text's ends, a word has half the overlap on each side.
    for window in WindowCutter(tokenizer, 12, 4).cut(["a"] * 50, list(range(50)))[1:-1]:
        assert np.flatnonzero(window.labels != IGNORE).tolist() == [3, 4, 5, 6, 7, 8]


@pytest.mark.pretrained
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]
)
def test_words_get_the_pieces_that_they_have_in_running_text(name):
    tokenizer = load_tokenizer(name, "name")
    cutter = WindowCutter(tokenizer, 64, None)
    words = ["Unbelievably", ",", "São", "Paulo", "'s", "#1", "서울", "😀", "U.S."]
    (window,) = cutter.cut(words, list(range(len(words))))
    assert window.input_ids.tolist() == tokenizer(" ".join(words))["input_ids"]

    (window,) = cutter.cut(["\u200b", "a", "", "\ufe0f", "\x00", "b"], list(range(6)))
    assert window.labels[window.labels != IGNORE].tolist() == list(range(6))
    assert tokenizer.decode(window.input_ids[window.labels == 5]).strip() == "b"
