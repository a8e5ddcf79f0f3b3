"""A checkpoint's tokenizer and stored config reach nothing outside it, and claim neither memory nor time."""

import json

import pytest
import transformers

from model import stored_config
from model.transformer import make_config, make_transformer
from utils.errors import CheckpointError, ConfigError
from utils.pretrained import UntrainedTokenizer, load_tokenizer, without_unsafe
from utils.stored_tokenizer import tokenizer_from_data, tokenizer_to_data
from utils.text.tokenizers import fit_tokenizer

TEXTS = ["The small cat  purrs, naïvely.", " 고양이 <b>\n\tand a Dog"]
VOCAB = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat"])}
BERT = {"model_type": "bert", "hidden_size": 4, "num_attention_heads": 1, "intermediate_size": 4, "vocab_size": 8}
HUGE = 10**6  # which would be slow, but no danger to the machine if a check were lost


def assert_round_trip(tokenizer):
    files = tokenizer_to_data(tokenizer)
    again = tokenizer_from_data(files)
    assert type(again) is type(tokenizer)
    assert again(TEXTS) == tokenizer(TEXTS)
    assert again(*TEXTS) == tokenizer(*TEXTS)
    assert again.get_vocab() == tokenizer.get_vocab()
    assert again.all_special_tokens == tokenizer.all_special_tokens
    assert again.chat_template == tokenizer.chat_template

    files_again = tokenizer_to_data(again)
    assert files_again.get("tokenizer.json") == files.get("tokenizer.json")
    settings, settings_again = (json.loads(each["tokenizer_config.json"]) for each in (files, files_again))
    for key in settings.keys() - {"is_local"}:
        assert settings_again[key] == settings[key]


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "word"])
def test_a_trained_tokenizer_comes_back_the_same(kind):
    assert_round_trip(fit_tokenizer(UntrainedTokenizer(kind, {}), lambda: TEXTS * 3))


def test_a_tokenizer_written_in_python_comes_back_the_same():
    assert_round_trip(transformers.ByT5Tokenizer(padding_side="left", model_max_length=77))


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        pytest.param("distilbert/distilgpt2", marks=pytest.mark.exhaustive),
        pytest.param("google-t5/t5-small", marks=pytest.mark.exhaustive),
        pytest.param("FacebookAI/roberta-base", marks=pytest.mark.exhaustive),
        pytest.param("FacebookAI/xlm-roberta-base", marks=pytest.mark.exhaustive),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.exhaustive),
    ],
)
def test_a_published_tokenizer_comes_back_the_same(name):
    assert_round_trip(load_tokenizer(name, "tokenizer"))


@pytest.fixture
def files():
    return tokenizer_to_data(transformers.BertTokenizer(vocab=VOCAB))


@pytest.fixture
def private(tmp_path):
    """A file of the user's, which would do as a vocabulary."""
    path = tmp_path / "private.txt"
    path.write_text("\n".join([*VOCAB, "secret"]))
    return str(path)


def changed(files, name, changes):
    return files | {name: json.dumps(json.loads(files.get(name, "{}")) | changes)}


@pytest.mark.parametrize("name", ["tokenizer_config.json", "special_tokens_map.json"])
@pytest.mark.parametrize("kind", ["BertTokenizer", "TokenizersBackend", "ProphetNetTokenizer"])
def test_no_setting_names_a_file(files, private, name, kind):
    files = changed(files, "tokenizer_config.json", {"tokenizer_class": kind}) | {
        "prophetnet.tokenizer": "\n".join(VOCAB)
    }
    expected = tokenizer_to_data(tokenizer_from_data(files))
    keys = ["vocab", "vocab_file", "merges", "tokenizer_file", "gguf_file", "source_spm", "name_or_path"]
    attempts = [{key: private} for key in keys] + [{"init_inputs": [private]}, {"fast_tokenizer_files": [private]}]
    for attempt in attempts:
        assert tokenizer_to_data(tokenizer_from_data(changed(files, name, attempt))) == expected


@pytest.mark.parametrize("key", ["extra_special_tokens", "model_specific_special_tokens", "sp_model_kwargs"])
def test_no_nested_setting_names_a_file(files, private, key):
    files = changed(files, "tokenizer_config.json", {key: {"vocab_file": private, "model_file": private}})
    assert private not in str(tokenizer_to_data(tokenizer_from_data(files)))


@pytest.mark.parametrize("key", ["vocab", "vocab_file", "init_inputs"])
def test_a_missing_vocabulary_is_not_taken_from_a_file(files, private, key):
    del files["tokenizer.json"]
    files = changed(files, "tokenizer_config.json", {key: [private] if key == "init_inputs" else private})
    with pytest.raises(CheckpointError, match=r"no tokenizer\.json"):
        tokenizer_from_data(files)


def test_the_vocabulary_cannot_be_a_path(files, private):
    model = json.loads(files["tokenizer.json"])["model"] | {"vocab": private}
    with pytest.raises(CheckpointError, match="does not hold its vocabulary"):
        tokenizer_from_data(changed(files, "tokenizer.json", {"model": model}))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("tokenizer_config.json", "{"),
        ("tokenizer_config.json", "[]"),
        ("tokenizer_config.json", "고"),
        ("tokenizer_config.json", 5),
        ("tokenizer_config.json", {"tokenizer_class": None}),
        ("tokenizer_config.json", {"tokenizer_class": "AutoModel"}),
        ("tokenizer_config.json", {"tokenizer_class": "RagTokenizer"}),
        ("tokenizer_config.json", {"tokenizer_class": "ByT5Tokenizer", "extra_ids": HUGE}),
        ("tokenizer_config.json", {"pad_token": 5}),
        ("tokenizer_config.json", {"padding_side": "\x1b[2J\n"}),
        ("tokenizer_config.json", {"model_max_length": "long"}),
        ("special_tokens_map.json", "5"),
        ("tokenizer.json", ""),
        ("tokenizer.json", {"model": {"type": "WordLevel", "vocab": {"a": HUGE}, "unk_token": "a"}}),
        ("tokenizer.json", {"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAAA"}}),
        (5, ""),
    ],
)
def test_a_damaged_tokenizer_gets_one_line(files, name, damage):
    files = changed(files, name, damage) if isinstance(damage, dict) else files | {name: damage}
    with pytest.raises(CheckpointError, match="checkpoint's tokenizer") as refusal:
        tokenizer_from_data(files)
    assert str(refusal.value).isprintable()


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (BERT | {"num_hidden_layers": HUGE}, "num_hidden_layers is above"),
        (BERT | {"num_labels": HUGE}, "num_labels is above"),
        ({"model_type": "gpt2", "n_layer": HUGE}, "n_layer is above"),
        ({"model_type": "albert", "inner_group_num": HUGE}, "inner_group_num is above"),
        ({"model_type": "funnel", "block_repeats": [1, HUGE, 1]}, "block_repeats is above"),
        ({"model_type": "gpt_neo", "attention_types": [[["global"], HUGE]]}, "attention_types is above"),
        ({"model_type": "gemma3", "text_config": {"num_hidden_layers": HUGE}}, "num_hidden_layers is above"),
        ({"model_type": "detr"}, "no recipe takes detr"),
        ({"model_type": "timm_wrapper"}, "no recipe takes timm_wrapper"),
        ({"model_type": "encoder-decoder", "encoder": {"model_type": "dpt"}}, "no recipe takes dpt"),
        (BERT | {"backbone": "./elsewhere"}, "outside"),
        ({"model_type": "gemma3n", "vision_config": {"model_args": {"checkpoint_path": "./x"}}}, "outside"),
        ({"model_type": "gemma3n", "vision_config": {"architecture": "local-dir:./x"}}, "outside"),
        ({"model_type": "unheard_of"}, "no model_type"),
        ({"hidden_size": 4}, "no model_type"),
        ({"model_type": ["bert"]}, "cannot be used"),
        (BERT | {"hidden_size": "\x1b[2J\n"}, "hidden_size"),
        (BERT | {"id2label": {"a": "b"}}, "cannot be used"),
        (BERT | {5: 5}, "cannot be used"),
        ("bert", "cannot be used"),
    ],
)
def test_an_odd_stored_config_gets_one_line(stored, message):
    with pytest.raises(CheckpointError, match=message) as refusal:
        make_config(None, None, stored, None)
    assert str(refusal.value).isprintable()


def test_counts_that_multiply_are_limited(monkeypatch):
    monkeypatch.setattr(stored_config, "MAX_MODULES", 300)
    fields = {"model_type": "albert", "num_hidden_groups": 10, "inner_group_num": 10, "embedding_size": 4}
    with pytest.raises(ConfigError, match="over 300 modules"):
        make_transformer(transformers.AutoModelForMaskedLM, make_config(None, None, BERT | fields, None), None)


def test_fields_cannot_replace_methods_and_labels_are_not_fields():
    labels = [f"label {index}" for index in range(5000)] + ["layers", "backbone", "model_type"]
    config = transformers.BertConfig(id2label=dict(enumerate(labels)), label2id={n: i for i, n in enumerate(labels)})
    stored = json.loads(config.to_json_string(use_diff=False)) | {"to_dict": 5, "return_dict": False}
    rebuilt = make_config(None, None, stored, None)
    assert rebuilt.to_dict() == config.to_dict()


@pytest.mark.exhaustive
def test_every_architecture_that_a_recipe_takes_passes_the_checks():
    from transformers.models.auto import modeling_auto

    refused = {}
    for task in ("SEQUENCE_CLASSIFICATION", "MASKED_LM", "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM"):
        for kind in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES"):
            try:
                config = transformers.CONFIG_MAPPING[kind]()
            except Exception:  # it has no default
                continue
            stored = without_unsafe(json.loads(config.to_json_string(use_diff=False)))
            try:
                stored_config.checked_stored_config(stored)
            except CheckpointError as error:
                refused[kind] = str(error)
    assert refused == {}


def test_without_unsafe_looks_into_dicts_and_lists():
    settings = {"a": {"auto_map": 1, "b": [{"vocab_file": "x", "c": 2}, 3]}, "_d": 4, "e": {"__float__": "Infinity"}}
    assert without_unsafe(settings) == {"a": {"b": [{"c": 2}, 3]}, "e": {"__float__": "Infinity"}}
