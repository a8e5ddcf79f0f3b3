"""Generators learn the tokens that their tokenizer or template gives, and write what they have learnt."""

import json
import re

import pytest
import sentencepiece
import torch
import transformers
from support import logged, write_csv

from options.fast_paths import speed_up
from options.tokens.scores import TokenCrossEntropy
from recipes.generation.generator import TextGenerator
from recipes.generation.loader import GenerationLoader
from recipes.generation.tests.tiny import tiny
from utils.errors import ConfigError
from utils.log import start_logging
from utils.pretrained import UntrainedTokenizer, load_tokenizer
from utils.text.tokenizers import fit_tokenizer

PAIRS = [("the old bridge", "le vieux pont"), ("a bridge", "un pont"), ("the harbour at night", "le port la nuit")]
SEQ2SEQ = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("attention_heads", "ffn_dim")}
SEQ2SEQ |= {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "dropout": 0.0, "max_position_embeddings": 64}
LETTERS = ["<s>", "<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz"]


def write_pairs(folder, pairs):
    (folder / "pairs.jsonl").write_text("".join(json.dumps({"text": a, "target": b}) + "\n" for a, b in pairs))


def loader_of(folder, tokenizer, pairs=PAIRS, **args):
    start_logging(main_process=True)
    if pairs:
        write_pairs(folder, pairs)
    options = {"data_files": {"train": "pairs.jsonl"}, "data_dir": str(folder), "batch_size": 8, "shuffle": False}
    return GenerationLoader(tokenizer, **options | args)


def byte_level(*special):
    """Every byte is a token, with merges for the spaces and line breaks that meet at a boundary."""
    texts = [" ".join(pair) for pair in PAIRS] * 3 + ["\n\n", "    y"] * 9
    tokenizer = fit_tokenizer(UntrainedTokenizer("bpe", {"vocab_size": 300, "min_frequency": 1}), lambda: texts)
    tokenizer.add_special_tokens({"eos_token": "</s>", "additional_special_tokens": list(special)})
    return tokenizer


def spm_file(path, texts):
    with path.open("wb") as file:
        options = {"vocab_size": 40, "hard_vocab_limit": False, "minloglevel": 2, "model_type": "bpe"}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts * 9), model_writer=file, **options)
    made = sentencepiece.SentencePieceProcessor(model_file=str(path))
    return [made.id_to_piece(index) for index in range(3, made.get_piece_size())]


def translator(folder, family):
    """A saved random model, and the codes of English and French."""
    sources, targets = map(list, zip(*PAIRS, strict=True))
    pieces = spm_file(folder / "source.spm", sources) + spm_file(folder / "target.spm", targets)
    pieces += spm_file(folder / "both.spm", sources + targets)
    vocab = {piece: index for index, piece in enumerate(dict.fromkeys(LETTERS[:4] + pieces))}
    (folder / "pieces.json").write_text(json.dumps(vocab))
    scored = [(letter, -1.0) for letter in LETTERS]
    kind, codes = "mbart", ("en_XX", "fr_XX")
    if family == "marian":
        files = [str(folder / name) for name in ("source.spm", "target.spm", "pieces.json")]
        tokenizer, kind, codes = transformers.MarianTokenizer(*files), "marian", (None, None)
    elif family == "m2m100":
        tokenizer = transformers.M2M100Tokenizer(str(folder / "pieces.json"), str(folder / "both.spm"))
        kind, codes = "m2m_100", ("en", "fr")
    elif family == "nllb":
        tokenizer = transformers.NllbTokenizer(vocab={letter: i for i, letter in enumerate(LETTERS)}, merges=[])
        kind, codes = "m2m_100", ("eng_Latn", "fra_Latn")
    else:
        tokenizer = {"mbart": transformers.MBartTokenizer, "mbart50": transformers.MBart50Tokenizer}[family](
            vocab=scored
        )
    size = max(len(tokenizer), *tokenizer.all_special_ids) + 120
    config = transformers.AutoConfig.for_model(kind, **SEQ2SEQ, vocab_size=size, pad_token_id=1, init_std=0.15)
    config.update({"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0, "attention_dropout": 0.0})
    config.decoder_start_token_id = {"mbart": None, "marian": 1}.get(family, 2)
    torch.manual_seed(0)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    return str(folder / "model"), codes


def memorise(project, pairs, tokenizer=None, kind="gpt2", name=None, steps=60, **args):
    write_pairs(project.root, pairs)
    config = tiny(
        project.root, kind, trainer={"epochs": steps, "monitor": "off", "eval_every": 999, "save_period": 999}
    )
    config["data_loader"]["data_files"] = {"train": "pairs.jsonl"}
    config["data_loader"]["args"] |= {"task_prompt": None, "max_input_length": 32, "max_target_length": 28, **args}
    config |= {"lr_scheduler": None, "tokenizer": None}
    if name:
        config["model"]["args"] = {"name": name}
    else:
        tokenizer.save_pretrained(project.root / "tokenizer")
        config["tokenizer"] = str(project.root / "tokenizer")
    result = project.train(config)
    texts = [text for text, _ in pairs]
    ours = [row["prediction"] for row in project.run("predict", "-r", result.folder, *texts).rows]
    folder, predict = project.export(result.folder)
    assert [predict(text) for text in texts] == ours
    return ours, folder, result


@pytest.mark.filterwarnings("ignore:Recommended")
@pytest.mark.parametrize("family", ["marian", "mbart", "mbart50", "m2m100", "nllb"])
@pytest.mark.quick_cases(2)
def test_translation_has_the_tokenizer_s_labels_and_transformers_loss(project, family):
    name, (source, target) = translator(project.root, family)
    languages = {"source_language": source, "target_language": target}
    loader = loader_of(project.root, load_tokenizer(name, "name"), encoder_decoder=True, **languages)
    data, labels = next(iter(loader))
    settings = {"src_lang": source, "tgt_lang": target} if source else {}
    theirs = transformers.AutoTokenizer.from_pretrained(name, **settings)
    expected = theirs([a for a, _ in PAIRS], text_target=[b for _, b in PAIRS], padding=True, return_tensors="pt")
    expected["labels"][expected["labels"] == theirs.pad_token_id] = -100
    assert torch.equal(labels["labels"], expected["labels"])
    assert torch.equal(data["input_ids"], expected["input_ids"])
    model = TextGenerator(loader.tokenizer, name=name, **loader.describe() | {"lengths": [30, 30]}).eval()
    speed_up(model)  # as ConfigParser does
    loss = TokenCrossEntropy()(model(**data), labels)["tokens"] / (labels["labels"] != -100).sum()
    assert loss.item() == pytest.approx(model.transformer(**expected).loss.item(), 1e-5)

    ours, folder, _ = memorise(project, PAIRS, name=name, **languages)
    assert ours == [b for _, b in PAIRS]
    if source:
        exported = transformers.AutoTokenizer.from_pretrained(folder)
        assert (exported.src_lang, exported.tgt_lang) == (source, target)
        generation = transformers.GenerationConfig.from_pretrained(folder)
        code = theirs.convert_tokens_to_ids(f"__{target}__" if family == "m2m100" else target)
        assert code in (generation.forced_bos_token_id, generation.decoder_start_token_id)
        with pytest.raises(ConfigError, match="target_language: the tokenizer has no 'french'"):
            loader_of(project.root, exported, encoder_decoder=True, target_language="french")
        with pytest.raises(ConfigError, match="target_language is missing"):
            loader_of(project.root, load_tokenizer(name, "name"), encoder_decoder=True)


@pytest.mark.filterwarnings("ignore:Recommended")
def test_a_marian_model_needs_a_target_language_only_if_it_has_several(tmp_path):
    tokenizer = load_tokenizer(translator(tmp_path, "marian")[0], "name")
    with pytest.raises(ConfigError, match="target_language"):
        loader_of(tmp_path, tokenizer, encoder_decoder=True, target_language="fra")
    tokenizer.supported_language_codes = [">>fra<<", ">>spa<<"]
    with pytest.raises(ConfigError, match="target_language is missing"):
        loader_of(tmp_path, tokenizer, encoder_decoder=True)
    for args in ({"target_language": "fra"}, {"task_prompt": ">>fra<< "}):
        assert loader_of(tmp_path, tokenizer, encoder_decoder=True, **args).format.task_prompt == ">>fra<< "


TEMPLATES = {
    "space": "{% for m in messages %}{% if m.role == 'user' %}Q: {{ m.content }} A:{% else %} {{ m.content }}</s>"
    "{% endif %}{% endfor %}",
    "trailing": "{% for m in messages %}{% if m.role == 'user' %}Q: {{ m.content }} A: {% else %}{{ m.content }}</s>"
    "{% endif %}{% endfor %}",
    "thinking": "{% for m in messages %}<t>{{ m.role[0] }}\n{% if m.role == 'assistant' %}[\n\n]\n{% endif %}"
    "{{ m.content }}<e>\n{% endfor %}{% if add_generation_prompt %}<t>a\n[\n{% endif %}",
}


@pytest.mark.parametrize("style", TEMPLATES)
def test_a_chat_learns_the_template_s_own_tokens(project, style):
    tokenizer = byte_level("<t>", "<e>")
    tokenizer.chat_template = TEMPLATES[style]
    loader = loader_of(project.root, tokenizer, chat_template=True)
    for example, (question, answer) in zip(loader.dataset, PAIRS, strict=True):
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        whole = tokenizer.apply_chat_template(turns, tokenize=False).removesuffix("\n")
        assert example.context + example.target == tokenizer.encode(whole, add_special_tokens=False)
        assert question in tokenizer.decode(example.context)
        assert answer in tokenizer.decode(example.target)
    assert memorise(project, PAIRS, tokenizer, chat_template=True)[0] == [b for _, b in PAIRS]


@pytest.mark.parametrize("kind", ["gpt2", "bart"])
def test_outputs_keep_indentation_learnt_special_tokens_and_a_spelt_out_end(project, kind):
    pairs = [("def f():", "    y = 1\n    y\n"), ("gap", "a<gap> b"), ("strike", "a </s> b"), ("plain", "pont")]
    ours, _, result = memorise(project, pairs, byte_level("<gap>"), kind, steps=80)
    assert ours == [target for _, target in pairs]
    assert re.search(r"1 targets spell out an end or pad token, the first at .*line 3", result.err)


@pytest.mark.parametrize("args", [{}, {"encoder_decoder": True}, {"chat_template": True}])
def test_a_target_that_is_cut_has_no_end_token(tmp_path, args):
    tokenizer = byte_level()
    tokenizer.chat_template = TEMPLATES["space"]
    cut, whole = loader_of(tmp_path, tokenizer, [("a", "z y x w v u"), ("a", "z")], max_target_length=5, **args).dataset
    assert len(cut.target) == 5 and tokenizer.eos_token_id not in cut.target
    assert whole.target[-1] == tokenizer.eos_token_id


@pytest.mark.parametrize("make", [byte_level, transformers.ByT5Tokenizer])
@pytest.mark.parametrize(("side", "kept"), [("right", "0123"), ("left", "6789")])
def test_an_input_is_cut_on_the_tokenizer_s_side_with_or_without_offsets(tmp_path, capsys, make, side, kept):
    tokenizer = make()
    tokenizer.truncation_side = side
    limit = 4 + len(tokenizer.encode(""))
    (example,) = loader_of(
        tmp_path, tokenizer, [("0123456789", "a")], encoder_decoder=True, max_input_length=limit
    ).dataset
    assert example.context == tokenizer.encode(kept)
    assert "1 of 1 texts are truncated" in capsys.readouterr().err


def write_t5(folder):
    """A saved random model whose tokenizer, like T5's own, has no braces, line breaks or accents."""
    pieces = [(piece, -1.0) for piece in ["<pad>", "</s>", "<unk>", *LETTERS[4:], *'":1']]
    tokenizer = transformers.T5Tokenizer(vocab=[*pieces, ("<extra_id_0>", 0.0)], extra_ids=1)
    size = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    torch.manual_seed(0)
    config = transformers.T5Config(**size, vocab_size=len(tokenizer), decoder_start_token_id=0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def test_characters_that_t5_cannot_write_are_added(project):
    pairs = [("a", '{"a": 1}'), ("b", "x {y\n  z"), ("c", "naïve is my name"), ("d", "so<extra_id_0> on")]
    ours, folder, result = memorise(project, pairs, name=write_t5(project.root / "base"), steps=120)
    assert ours[0] == pairs[0][1]
    exported = transformers.AutoTokenizer.from_pretrained(folder)
    assert all(exported.decode(exported.encode(target)) == f"{target}</s>" for _, target in pairs)

    write_pairs(project.root, [*pairs, ("e", "a < b")])
    again = ["-c", result.folder / "config.json", "--init", result.folder, "--set", "trainer.epochs=1"]
    assert "add_characters" in project.refused(*again)
    project.train(*again, "--set", "data_loader.args.add_characters=false")


@pytest.mark.parametrize("pair", [("สวัสดี ครับ", "good day to you"), ("good day to you", "สวัสดี ครับ")])
def test_a_language_that_the_tokenizer_does_not_know_is_refused(project, pair):
    write_pairs(project.root, [pair] * 4)
    model = {"args": {"name": write_t5(project.root / "base"), "architecture": None}}
    config = tiny(project.root, "t5", model=model) | {"tokenizer": None}
    assert "model.args.name" in project.refused(config, "--data", project.root / "pairs.jsonl")


def test_several_fields_as_the_input_and_as_references(tmp_path):
    rows = [["Translate.", "a bridge", "un pont", "le pont"], ["Greet.", "", "salut", ""]]
    write_csv(tmp_path / "a.csv", rows, ["task", "input", "one", "two"])
    columns = {"input_column": ["task", "input"], "target_column": ["one", "two"]}
    loader = loader_of(tmp_path, byte_level(), None, data_files={"train": "a.csv"}, **columns)
    pairs = [(example.pair.text, example.pair.references) for example in loader.dataset]
    assert pairs == [("Translate.\na bridge", ["un pont", "le pont"])] * 2 + [("Greet.", ["salut"])]
    assert loader.read_inputs(str(tmp_path / "a.csv")) == ["Translate.\na bridge", "Greet."]


def test_aligned_files_stay_aligned_past_a_stray_return_or_nul(tmp_path):
    (tmp_path / "a.src").write_bytes(b"the\r bridge\nthe\0port\nnight\n")
    (tmp_path / "a.tgt").write_bytes(b"pont\nport\nnuit\n")
    loader = loader_of(tmp_path, byte_level(), None, data_files={"train": ["a.src", "a.tgt"]})
    assert [(example.pair.text[-4:], *example.pair.references) for example in loader.dataset] == [
        ("idge", "pont"),
        ("port", "port"),
        ("ight", "nuit"),
    ]


def test_a_mixture_of_experts_trains_on_transformers_loss(project):
    tokenizer = byte_level()
    size = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_local_experts": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": len(tokenizer)}
    config = transformers.MixtralConfig(**size, **heads, output_router_logits=True, router_aux_loss_coef=1.0)
    theirs = transformers.MixtralForCausalLM(config)
    theirs.save_pretrained(project.root / "model")
    tokenizer.save_pretrained(project.root / "model")
    data, target = next(iter(loader_of(project.root, tokenizer)))
    inputs = {key: data[key] for key in ("input_ids", "attention_mask")}
    expected = theirs(**inputs, labels=target["labels"], shift_labels=target["labels"])
    assert expected.aux_loss > 1
    _, _, result = memorise(project, PAIRS, name=str(project.root / "model"), steps=1)
    assert logged(result.folder, "loss")[1] == pytest.approx(expected.loss.item(), 1e-5)


@pytest.mark.parametrize("kind", ["switch_transformers", "nllb-moe"])
def test_an_encoder_decoder_of_experts_trains_on_transformers_loss(tmp_path, kind):
    loader = loader_of(tmp_path, byte_level(), encoder_decoder=True, max_input_length=30, max_target_length=30)
    fields = {"num_experts": 2, "router_aux_loss_coef": 1.0, "router_z_loss_coef": 0.5, "output_router_logits": True}
    if kind == "nllb-moe":
        fields |= SEQ2SEQ | {"encoder_sparse_step": 1, "decoder_sparse_step": 1}
    else:
        fields |= {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_heads": 2, "num_layers": 2, "num_decoder_layers": 2}
        fields |= {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    ids = {"vocab_size": len(loader.tokenizer), "pad_token_id": 0, "decoder_start_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **fields, **ids)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(tmp_path / "model")
    model = TextGenerator(loader.tokenizer, name=str(tmp_path / "model"), **loader.describe()).train()
    speed_up(model)
    data, target = next(iter(loader))

    torch.manual_seed(0)
    output = model(**data)
    ours = TokenCrossEntropy()(output, target)["tokens"] / (target["labels"] != -100).sum()
    torch.manual_seed(0)
    theirs = model.transformer(data["input_ids"], data["attention_mask"], labels=target["labels"])
    assert output["auxiliary_loss"] > 1 and ours.item() == pytest.approx(theirs.loss.item(), 1e-5)
    inputs = loader.for_inputs(["a bridge"])
    assert model.eval().predict(next(iter(inputs))[0])
