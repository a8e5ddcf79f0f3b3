"""The model that is trained, scored and exported is the one that the user meant."""

import random
from pathlib import Path

import pytest
import torch
import transformers
from support import FILLER, WORDS, load, logged, topic_rows, toy_config, write_csv
from tiny_classifier import tiny
from tokenizers import Tokenizer, models, pre_tokenizers

import export
import predict
import train
from model.model import TextClassifier
from model.transformer import READS_PADDING
from parse_config import ConfigParser
from utils.config.read import merge
from utils.pretrained import UntrainedTokenizer, load_tokenizer
from utils.text.tokenizers import fit_tokenizer

VOCABULARY = [*FILLER, *(word for words in WORDS.values() for word in words), "house", "large"]
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def bert_tokenizer(kind="word", words=VOCABULARY):
    return fit_tokenizer(UntrainedTokenizer(kind, {"min_frequency": 1}), lambda: words)


def decoder_tokenizer():
    """Like GPT-2's, it adds nothing to a text, nor between two."""
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["<end>", "?", *VOCABULARY])}, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", unk_token="?")


def base(folder, kind="bert", tokenizer=None, auto_class=transformers.AutoModel, **fields):
    """Save a tiny pretrained model, and return the changes to a config that start from it."""
    tokenizer = tokenizer or bert_tokenizer()
    sizes = {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 32} if kind == "xlnet" else SMALL
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(tokenizer), **{"initializer_range": 0.3} | sizes | fields
    )
    torch.manual_seed(0)
    auto_class.from_config(config).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    return {"model": {"args": {"name": str(folder / "base"), "architecture": None}}, "tokenizer": None}


def test_a_tie_in_the_monitored_score_is_broken_by_val_loss(project):
    def stuck(output, target):
        return 0.0

    changes = {"monitor": "max val_stuck", "early_stop": 1, "eval_at_start": True, "save_dir": str(project.saved)}
    result = train.train(toy_config(metrics=["stuck"], trainer=changes), extra=[stuck])
    losses = logged(result.folder, "val_loss")
    assert load(result.best)["step"] == min(losses, key=losses.get) == 15


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("trainer.monitor=min val_accuracy", '"max val_accuracy"'),
        ("trainer.monitor=max val_loss", '"min val_loss"'),
        ("loss=nll_loss", "cross_entropy"),
        ("num_train_epochs=8", "trainer.epochs"),
        ("model_name=x", "model.args.name"),
        ("max_seq_length=128", "max_length"),
        ("trainer.warmup_steps=5", "lr_scheduler.args.warmup"),
        ("trainer.label_smoothing=0.1", "loss.args.label_smoothing"),
        ("trainer.per_device_train_batch_size=4", "data_loader.args.batch_size"),
    ],
)
def test_a_plain_mistake_is_refused_before_training(project, change, words):
    assert words in project.refused(toy_config(), "--set", change)
    assert not list(project.saved.rglob("*.pth"))


@pytest.mark.parametrize("kind", ["bert", "llama"])
@pytest.mark.parametrize("lora", [None, {}])
@pytest.mark.quick_cases(2)
def test_regression_learns_and_exports_in_the_user_s_units(project, kind, lora):
    rng = random.Random(0)
    rows = [
        (f"{text} {size} house", price)
        for text, _ in topic_rows(60, 0)
        for size, price in [("small", 2e5), ("large", 4e5)]
    ]
    file = write_csv(project.root / "prices.csv", rng.sample(rows, len(rows)))
    config = tiny(project.root, loss="mse_loss", metrics=["rmse"], trainer={"epochs": 20, "monitor": "min val_rmse"})
    config = merge(config, base(project.root, kind, pad_token_id=0, initializer_range=0.1))
    config["data_loader"]["type"], config["model"]["args"]["lora"] = "TextRegressionLoader", lora
    folder = project.train(config, "--data", file).folder
    assert min(logged(folder, "val_rmse").values()) < 5e4  # the mean alone gives 1e5

    texts = ["the small house", "the large house"]
    ours = [row["prediction"] for row in predict.load(folder).predict(texts)]
    exported, _ = project.export(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(exported)
    inputs = transformers.AutoTokenizer.from_pretrained(exported)(texts, return_tensors="pt")
    assert model(**inputs).logits[:, 0].tolist() == pytest.approx(ours, rel=1e-4)

    # Training goes on from either, at the same error.
    best = load(folder / "model_best.pth")["scores"]["val_rmse"]
    for start in (["--init", folder], ["--set", f"model.args.name={exported}"]):
        again = project.train(config, "--data", file, *start, "--set", "trainer.max_steps=1").folder
        assert logged(again, "val_rmse")[0] == pytest.approx(best, rel=1e-3)


@pytest.mark.parametrize("is_exported", [False, True])
@pytest.mark.parametrize("units", [(1, 2e5), (2e5, 1)])
def test_a_head_for_numbers_of_another_size_is_trained_afresh(project, units, is_exported):
    def prices(unit, seed):
        sizes = {"small": unit, "large": 2 * unit}
        rows = [(f"{text} {size} house", price) for text, _ in topic_rows(40, seed) for size, price in sizes.items()]
        return write_csv(project.root / f"{seed}.csv", rows)

    config = tiny(project.root, loss="mse_loss", metrics=["rmse"], trainer={"epochs": 3, "monitor": "min val_rmse"})
    config = merge(config, base(project.root))
    config["data_loader"]["type"] = "TextRegressionLoader"
    first = project.train(config, "--data", prices(units[0], 0)).folder
    start = ["--set", f"model.args.name={project.export(first)[0]}"] if is_exported else ["--init", first]
    second = project.train(config, "--data", prices(units[1], 1), *start).folder
    (row,) = predict.load(second).predict(["the small house"])
    assert 0.5 * units[1] < row["prediction"] < 2.5 * units[1]


@pytest.mark.parametrize("kind", ["llama", "albert", "xlnet"])
def test_a_pair_has_its_separator_and_its_segments(project, kind):
    tokenizer = decoder_tokenizer() if kind == "llama" else bert_tokenizer()
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
    rows = [(text, "the paw", label) for text, label in topic_rows(30, 0)]
    file = write_csv(project.root / "pairs.csv", rows, ["text", "other", "label"])
    config = merge(tiny(project.root, trainer={"max_steps": 1}), base(project.root, kind, tokenizer))
    folder = project.train(config, "--data", file, "--set", "data_loader.args.pair_column=other").folder

    pairs = [("the paw", "is a bone"), ("the paw is a", "bone")]
    ours = [row["probabilities"]["cats"] for row in predict.load(folder).predict([*pairs[0], *pairs[1]])]
    assert abs(ours[0] - ours[1]) > 1e-5
    exported, classify = project.export(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(exported)
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    for pair, probability in zip(pairs, ours, strict=True):
        inputs = tokenizer(*pair, return_token_type_ids=kind != "llama", return_tensors="pt")
        assert model(**inputs).logits.softmax(1)[0, 0].item() == pytest.approx(probability, abs=1e-5)
        assert {row["label"]: row["score"] for row in classify(*pair)}["cats"] == pytest.approx(probability, abs=1e-5)


@pytest.mark.parametrize("kind", ["fnet", "convbert", "mobilebert"])
def test_a_prediction_does_not_depend_on_its_batch(kind):
    assert kind in READS_PADDING
    sizes = {key: value for key, value in SMALL.items() if kind != "fnet" or "heads" not in key}
    if kind == "mobilebert":
        sizes |= {"embedding_size": 8, "intra_bottleneck_size": 8, "true_hidden_size": 8}
    torch.manual_seed(0)
    tokenizer = bert_tokenizer()
    model = TextClassifier(["a", "b"], None, {"model_type": kind, "initializer_range": 0.3, **sizes}, tokenizer).eval()
    texts = ["the paw is very small and old", "the bone", "a fin is near the tank", "one paw"]
    together = model(**tokenizer(texts, padding=True, return_tensors="pt"))
    alone = [model.transformer(**tokenizer(text, return_tensors="pt")).logits for text in texts]
    torch.testing.assert_close(together, torch.cat(alone), rtol=1e-4, atol=1e-5)


class TwoHeads(TextClassifier):
    def __init__(self, label_names, **options):
        super().__init__(label_names, **options)
        self.mix = torch.nn.Linear(len(label_names), len(label_names))

    def forward(self, **inputs):
        return self.mix(super().forward(**inputs))


def test_an_export_loses_no_layer(project, topics):
    config = merge(tiny(topics, trainer={"save_dir": str(project.saved)}), base(project.root))
    config["model"]["type"] = "TwoHeads"
    best = train.train(config, extra=[TwoHeads]).best
    export.main(["-r", str(best), "-o", str(exported := project.root / "exported")], [TwoHeads])
    torch.testing.assert_close(TwoHeads.from_pretrained(exported).state_dict(), load(best)["state_dict"])
    assert "pipeline" not in (exported / "README.md").read_text()
    assert not [file.name for file in exported.iterdir() if str(project.root).encode() in file.read_bytes()]


@pytest.mark.parametrize("labels", [["poor", "fair", "great"], ["poor", "great"], None])
def test_a_ready_made_head_is_not_scored_on_other_labels(project, topics, labels):
    head = {"id2label": dict(enumerate(labels))} if labels else {}
    changes = base(project.root, auto_class=transformers.AutoModelForSequenceClassification, **head)
    assert "cats, dogs, fish" in project.refused(merge(tiny(topics), changes), script="test")


def test_text_that_the_tokenizer_cannot_read_is_refused(project):
    file = write_csv(
        project.root / "thai.csv", [(f"อาหารอร่อยมาก{number} the", "ab"[number % 2]) for number in range(20)]
    )
    assert "xlm-roberta" in project.refused(merge(tiny(project.root), base(project.root)), "--data", file)


def test_an_added_word_does_not_split_others(tmp_path):
    bert_tokenizer("wordpiece", ["a particular curriculum in the"]).save_pretrained(tmp_path)
    tokenizer = load_tokenizer(str(tmp_path), "tokenizer", add_tokens=["icu", "{"])
    assert " ".join(tokenizer.tokenize("a particular curriculum icu{a")) == "a particular curriculum icu { a"


@pytest.mark.parametrize(
    ("kind", "fields"), [("xlnet", {}), ("cohere", {"use_qk_norm": True, "num_key_value_heads": 2})]
)
def test_weight_decay_spares_what_transformers_spares(kind, fields):
    sizes = (
        {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 32} if kind == "xlnet" else SMALL | {"pad_token_id": 0}
    )
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, vocab_size=9, **sizes, **fields))
    parser = ConfigParser({"optimizer": {"type": "AdamW", "weight_decay": 0.1}}, training=False)
    groups = parser.init_obj("optimizer", torch.optim, model).param_groups
    decayed = {parameter for group in groups if group["weight_decay"] for parameter in group["params"]}
    ours = {name for name, parameter in model.named_parameters() if parameter in decayed}
    assert ours == set(transformers.Trainer.get_decay_parameter_names(None, model))


def test_the_weights_do_not_follow_the_base_s_file(project):
    model = TextClassifier(["a", "b"], base(project.root)["model"]["args"]["name"])
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    file = Path(project.root, "base/model.safetensors")
    with file.open("r+b") as opened:
        opened.seek(file.stat().st_size // 2)
        opened.write(bytes(file.stat().st_size // 2))
    torch.testing.assert_close(model.state_dict(), before)
