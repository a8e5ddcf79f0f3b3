"""A very long text gives the tokens that it would if tokenized whole, and the tokenizer never sees much of it."""

import random
import sys

import pytest
import transformers
from marked_rows import BUILT_IN, RECIPE_OF, Marked, row
from support import finish

from options.fast_paths.pieces import training_pieces
from utils.config.read import merge
from utils.errors import DataError
from utils.pretrained import UntrainedTokenizer, load_tokenizer
from utils.text import long_texts
from utils.text.long_texts import cut_text, cut_texts
from utils.text.tokenizers import fit_tokenizer

RNG = random.Random(0)
WORDS = ["".join(RNG.choices("abcdefgé한", k=RNG.randint(1, 9))) for _ in range(300)]
SIZE = 25_000


def prose(size, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=size // 6))


TEXTS = {
    "prose": prose(SIZE),
    "no spaces": prose(SIZE).replace(" ", ""),
    "commas": prose(SIZE).replace(" ", ","),
    "one letter": "a" * SIZE,
    "blank between": prose(30) + " " * SIZE + prose(30, 1),
    "blank around": "\n" * SIZE + prose(900) + " \t" * SIZE,
    "a long word first": "abc" * SIZE + " " + prose(60),
    "sparse": (" " * 700).join(WORDS[:50]),
    "invisible": "ab" + "\0" * SIZE + " " + "\0" * 999 + "cd",
}


def trained(kind, texts):
    return fit_tokenizer(UntrainedTokenizer(kind, {"vocab_size": 400, "min_frequency": 1}), lambda: texts)


def assert_same_tokens(tokenizer, side):
    tokenizer.truncation_side = side
    for name, text in TEXTS.items():
        whole = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        for tokens in (20, 700):
            short = cut_text(tokenizer, text, tokens)
            ids = tokenizer(short, add_special_tokens=False, verbose=False)["input_ids"]
            part = slice(tokens) if side == "right" else slice(-tokens, None)
            assert ids[part] == whole[part], name
            assert (len(ids) > tokens) == (len(whole) > tokens), name
            assert len(short) < len(text) or tokens > 20, name


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "word"])
def test_a_cut_text_has_the_same_tokens(kind, side):
    assert_same_tokens(trained(kind, [prose(3000)]), side)


@pytest.mark.pretrained
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", ["distilbert/distilbert-base-uncased", "FacebookAI/roberta-base"])
@pytest.mark.quick_cases(1)
def test_so_it_has_with_real_tokenizers(name, side):
    assert_same_tokens(load_tokenizer(name, "name"), side)


@pytest.mark.parametrize("side", ["right", pytest.param("left", marks=pytest.mark.exhaustive)])
def test_a_cut_pair_is_truncated_as_the_whole_one_is(side):
    """An odd length leaves one token over, which goes to the text that had more."""
    tokenizer = trained("word", [prose(3000)])
    tokenizer.truncation_side = side
    texts = [prose(30), prose(17_000), prose(17_000, 1) + " a", prose(3000).replace(" ", " " * 40)]
    for first in texts:
        for second in texts:
            expected = tokenizer(first, second, truncation=True, max_length=800)
            assert tokenizer(*cut_texts(tokenizer, [first, second], 800), truncation=True, max_length=800) == expected


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "word"])
def test_a_tokenizer_learns_the_same_from_pieces(monkeypatch, kind):
    texts = [prose(9000), prose(90)]
    whole = trained(kind, texts).vocab
    monkeypatch.setattr(long_texts, "BATCH", 500)
    assert trained(kind, texts).vocab == whole


def test_a_trainer_gets_little_of_a_text_with_no_spaces():
    pieces = list(training_pieces(["first " + ("ab" * 50_000 + " ") * 30 + "last"]))
    assert sum(map(len, pieces)) < long_texts.BATCH + 100
    assert pieces[-1].endswith(" last")


@pytest.fixture
def largest_input(monkeypatch):
    """The most characters in one call to a tokenizer."""
    sizes = []
    call = transformers.PreTrainedTokenizerBase.__call__

    def recording_call(self, *texts, **options):
        sizes.append(sum(len("".join(text)) for text in texts))
        return call(self, *texts, **options)

    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "__call__", recording_call)
    return lambda: max(sizes)


@pytest.mark.parametrize("filler", ["x y ", "xyzx", pytest.param("    ", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("variant", RECIPE_OF)
@pytest.mark.quick_cases(4)
def test_no_recipe_tokenizes_a_long_cell_whole(tmp_path, largest_input, variant, filler):
    text = "[MASK] ___ " + filler * 40_000 + " z"
    assert len(text) > long_texts.BATCH
    data = Marked(tmp_path, variant)
    data.write([*map(row, range(8)), row(8) | dict.fromkeys(["text", "target", "abstract"], text)])
    loader = data.loader()
    if data.recipe == "infilling" and filler == "x y ":
        with pytest.raises(DataError, match="Input 1 has over 10,000 tokens"):
            loader.for_inputs([text])
    else:
        loader.for_inputs([text, text])
    if variant == "generation":
        config = data.config_with(input_column=None, task_prompt=None, encoder_decoder=False)
        data.loader(config=config).for_inputs([text])
    assert largest_input() <= long_texts.BATCH


@pytest.mark.parametrize("variant", RECIPE_OF)
def test_cutting_changes_no_batch(tmp_path, monkeypatch, variant):
    text = "m001" + " " * SIZE + "x y z " * 4000 + "m002"
    data = Marked(tmp_path, variant)
    data.write([*map(row, range(8)), row(8) | dict.fromkeys(["text", "target"], text) | {"spans": "[]"}])

    def batches(name):
        monkeypatch.setenv("FIRELIGHTER_CACHE", str(tmp_path / name))
        loader = data.loader(validation_split=0, batch_size=10_000)
        return [{key: value.tolist() for key, value in batch.items()} for batch, _ in loader]

    cut = batches("cut")
    for name, module in list(sys.modules.items()):
        if name.startswith("data_loader.") and hasattr(module, "LONG"):
            monkeypatch.setattr(module, "LONG", 10**9)
    assert cut == batches("whole")


LIMITED = """
import re, resource, sys
import predict, test, train
from transformers import AutoModelForSequenceClassification, BertModel, PreTrainedTokenizerFast
config, file, folder = sys.argv[2:]
size = int(re.search(r"VmSize:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
resource.setrlimit(resource.RLIMIT_AS, (size + 2**30, size + 2**30))
train.main(["-c", config, "--run-id", "a"])
test.main(["-r", folder, "--data", file])
predict.main(["-r", folder, "--data", file, "-o", folder + "/out.jsonl"])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("recipe", "kind", "gap"),
    [
        pytest.param(
            recipe, kind, gap, marks=[pytest.mark.exhaustive] * ((recipe, kind, gap) != (BUILT_IN[0], "bpe", ""))
        )
        for recipe in BUILT_IN
        for kind, gap in [("bpe", ""), ("wordpiece", " "), ("wordpiece", "")]
    ],
)
@pytest.mark.exhaustive
def test_a_12_mb_cell_fits_in_a_gibibyte(project, recipe, kind, gap):
    data = Marked(project.root, recipe)
    text = "[MASK] " + (gap.join(["some", "plain", "words", "again", ""]) * 700_000)[:12_000_000]
    data.write([*map(row, range(12)), row(12) | {"text": text}])
    config = merge(
        data.config_with(validation_split=0, score_trained_rows=True),
        {"trainer": {"epochs": None, "max_steps": 2, "monitor": "off"}},
    )
    config["tokenizer"] = {"type": kind, "args": {"vocab_size": 280}}
    script = LIMITED
    if recipe == "masked_lm":  # it would score every one of a million tokens
        script = script.replace("\ntest.main", "\n# test.main")
    if recipe == "infilling":  # it refuses to fill so long a text
        script = script.replace("\npredict.main", "\n# predict.main")
    folder = project.saved / config["name"] / "a"
    # Each thread reserves address space that it never uses.
    threads = {"TOKENIZERS_PARALLELISM": "false", "MALLOC_ARENA_MAX": "1"}
    finish(project.start("-c", script, "-", project.write_config(config), data.file, folder, env=threads))
