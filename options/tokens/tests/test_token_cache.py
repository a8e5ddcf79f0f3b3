"""The parts that recipes share: trained tokenizers, the token cache and masking."""

import itertools
import json
import os
import pickle
import random
import tracemalloc

import numpy as np
import pytest
from support import finish, wait_for

from options.tokens import cache as token_cache
from options.tokens.cache import cached_keys, cached_rows, cached_tokenizer, tokenize_stream
from options.tokens.masking import Masker
from utils.pretrained import UntrainedTokenizer
from utils.text.tokenizers import fit_tokenizer

RNG = random.Random(0)
WORDS = ["".join(RNG.choices("abcdefgé한", k=RNG.randint(1, 9))) for _ in range(300)]
TEXTS = [" ".join(RNG.choices(WORDS, k=12)) + ", " + RNG.choice(WORDS) + "." for _ in range(200)]


def trained(kind, size=330, texts=TEXTS):
    return fit_tokenizer(UntrainedTokenizer(kind, {"vocab_size": size, "min_frequency": 1}), lambda: texts)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRELIGHTER_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "word"])
def test_the_same_text_gives_the_same_vocabulary(kind):
    """The library's hash maps are seeded afresh for each training, so repeating in one process is a real trial."""
    first = trained(kind)
    assert all(trained(kind).vocab == first.vocab for _ in range(5))
    assert len(first) == 330
    assert len(first.all_special_ids) == len(first.added_tokens_decoder) == 5
    text = " ".join(WORDS[:5])
    assert first.decode(first(text)["input_ids"], skip_special_tokens=True) == text


@pytest.mark.parametrize("kind", ["wordpiece", "bpe"])
def test_streaming_gives_the_tokenizers_own_ids(monkeypatch, kind):
    monkeypatch.setattr(token_cache, "_BATCH", 300)
    tokenizer, texts = trained(kind), [*TEXTS[:9], " ".join(TEXTS[:30]), *TEXTS[9:20]]
    assert list(tokenize_stream(tokenizer, iter(texts))) == tokenizer(texts, add_special_tokens=False)["input_ids"]


def test_the_cache_is_keyed_by_settings_and_tokenizer():
    tokenizer, builds = trained("wordpiece"), []

    def rows(key, tokenizer):
        return cached_rows(key, tokenizer, lambda: builds.append(key) or [[1, 2], [], [300]], "test")

    assert [row.tolist() for row in rows("a", tokenizer)] == [[1, 2], [], [300]]
    tokenizer("used since", truncation=True, max_length=4)
    again = rows("a", tokenizer)
    rows("b", tokenizer), rows("a", trained("wordpiece", 331))
    assert builds == ["a", "b", "a"]
    assert isinstance(again.tokens, np.memmap)
    assert pickle.loads(pickle.dumps(again)).lengths().tolist() == [2, 0, 1]


def test_large_ids_are_kept_whole():
    tokenizer = trained("word", 70_000, [" ".join(map(str, range(70_000)))])
    assert cached_rows("a", tokenizer, lambda: [[69_999, 65_536]], "test")[0].tolist() == [69_999, 65_536]


def test_a_trained_tokenizer_is_cached_too():
    request = UntrainedTokenizer("wordpiece", {"vocab_size": 330})
    assert cached_tokenizer("a", request, lambda: TEXTS).vocab == cached_tokenizer("a", request, lambda: 1 / 0).vocab


DAMAGE = {
    "a third zeroed": lambda data: data[: len(data) // 3] + bytes(len(data) // 3) + data[len(data) // 3 * 2 :],
    "cut in half": lambda data: data[: len(data) // 16 * 8],
    "empty": lambda data: b"",
    "missing": None,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_any_damaged_file_is_built_again(tmp_path, damage):
    def read():
        tokenizer = cached_tokenizer("a", UntrainedTokenizer("word", {}), lambda: TEXTS[:9])
        rows = cached_rows("a", tokenizer, lambda: [[1, 2, 3]] * 9, "test", {"note": 1})
        rest = rows.without(np.arange(9) < 4)
        keys = cached_keys("a", lambda: range(1, 9))
        return tokenizer.vocab, rows.info["notes"], [row.tolist() for row in [*rows, *rest]], keys.tolist()

    vocabulary, *_ = read()
    files = {path: path.read_bytes() for path in (tmp_path / "cache").glob("*/[!.]*/*")}
    assert {"tokens.bin", "offsets.bin", "info.json", "keys.bin", "tokenizer.json"} <= {path.name for path in files}
    for path, content in files.items():
        path.unlink()
        if damage:
            path.write_bytes(damage(content))
        assert read() == (vocabulary, {"note": 1}, [[1, 2, 3]] * 14, list(range(1, 9)))
        assert path.read_bytes() == content


def test_building_holds_little_in_memory():
    tokenizer, row = trained("word"), [7] * 100
    tracemalloc.start()
    rows = cached_rows("a", tokenizer, lambda: itertools.repeat(row, 20_000), "test")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.tokens.nbytes / 8


BUILDER = """
import pathlib, sys, time
from utils.files import build_once
root = pathlib.Path(sys.argv[1])
def build(folder):
    (folder / "first-half").write_text(sys.argv[2])
    (root / f"building-{sys.argv[2]}").touch()
    while not (root / "go").exists():
        time.sleep(0.01)
    (folder / "second-half").write_text(sys.argv[2])
(root / f"started-{sys.argv[2]}").touch()
print([file.read_text() for file in build_once(root / "cache", build).iterdir()])
"""


def test_one_process_builds_while_others_wait_and_a_killed_build_is_not_used(project):
    root = project.root
    killed = project.start("-c", BUILDER, root, "a")
    wait_for((root / "building-a").exists, killed)
    others = [project.start("-c", BUILDER, root, name) for name in "bc"]
    wait_for(lambda: len(list(root.glob("started-*"))) == 3, killed)
    assert not (root / "cache").exists()
    os.kill(killed.pid, 9)
    killed.wait()
    (root / "go").touch()
    outputs = {finish(process).strip() for process in others}
    (winner,) = {path.name[-1] for path in root.glob("building-*")} - {"a"}
    assert outputs == {json.dumps([winner] * 2).replace('"', "'")}


@pytest.mark.parametrize("whole_word", [False, True])
def test_masking_rates_and_special_tokens(whole_word):
    tokenizer = trained("wordpiece")
    encoded = tokenizer(TEXTS * 10, [*TEXTS[1:], "unknown: z"] * 10, padding=True, return_tensors="np")
    ids, masker = encoded["input_ids"], Masker(tokenizer, 0.2, whole_word=whole_word)
    np.random.seed(0)
    shown, labels = (np.stack(part) for part in zip(*map(masker, ids), strict=True))
    chosen, special = labels != -100, np.isin(ids, tokenizer.all_special_ids)
    assert not (chosen & special).any()
    assert (labels[chosen] == ids[chosen]).all()
    assert (shown[~chosen] == ids[~chosen]).all()
    masked, kept = shown[chosen] == tokenizer.mask_token_id, shown[chosen] == ids[chosen]
    assert [chosen[~special].mean(), masked.mean(), kept.mean()] == pytest.approx([0.2, 0.8, 0.1], abs=0.01)
    assert not np.isin(shown[chosen][~masked], tokenizer.all_special_ids).any()
    assert (
        masker(ids[0], allowed=encoded["token_type_ids"][0] == 1)[1][encoded["token_type_ids"][0] == 0] == -100
    ).all()


def assert_whole_words(tokenizer, texts):
    """Against the tokenizer's own account of which word each token came from."""
    np.random.seed(0)
    masker, split_words = Masker(tokenizer, 0.5, whole_word=True), 0
    for text in texts:
        encoded = tokenizer(text)
        draws = np.stack([masker(np.array(encoded["input_ids"]))[1] != -100 for _ in range(30)])
        words = encoded.word_ids()
        for at in range(1, len(words) - 2):
            assert (draws[:, at] == draws[:, at + 1]).all() == (words[at] == words[at + 1])
            split_words += words[at] == words[at + 1]
    assert split_words > 5


@pytest.mark.parametrize("kind", ["wordpiece", "bpe"])
def test_whole_words_are_chosen_together(kind):
    assert_whole_words(trained(kind), TEXTS[:20])


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["distilbert/distilbert-base-uncased", "FacebookAI/roberta-base"])
def test_whole_words_with_real_tokenizers(name):
    from utils.pretrained import load_tokenizer

    assert_whole_words(load_tokenizer(name, "name"), ["Hypercholesterolaemia, (pneumothorax) and naïve tachycardia."])
