"""A run that is built from a config takes the fast paths. Nothing else would show that it had stopped doing so."""

import numpy as np
import pytest
import tiny_classifier
from support import shapes_from, write_topics

import predict
from options.distillation.tests.teachers import built
from options.fast_paths import known_code, layers
from options.fast_paths.vocabulary_layers import Embedding
from recipes.generation.tests import tiny as generation
from recipes.masked_lm.tests import tiny as masked_lm
from recipes.ranking.tests import tiny as ranking
from recipes.tagging.tests import tiny as tagging
from utils.config.read import merge
from utils.tensors import call

CONFIGS = {
    "classifier": lambda root: tiny_classifier.tiny(write_topics(root)),
    "masked_lm": lambda root: masked_lm.tiny(masked_lm.write_corpus(root), data_loader={"args": {"pack": False}}),
    "tagger": lambda root: tagging.tiny(tagging.write_entities(root)),
    "ranker": lambda root: ranking.tiny(ranking.write_logs(root)),
    "t5": lambda root: generation.tiny(generation.write_pairs(root), "t5"),
    "gpt2": lambda root: generation.tiny(generation.write_pairs(root), "gpt2"),
    "chat": lambda root: generation.tiny_chat(generation.write_chats(root), generation.write_base(root / "base")),
}
LORA = {"lora": {"r": 2}}
HALF = {"freeze": ["embeddings", "layer.0."], "dtype": "bfloat16"}


def padded_batch(loader):
    batch = loader.load(np.asarray(loader.sampler[:8]), 1)
    assert not batch.data["attention_mask"].all()
    return batch


def skips_padding(model, batch):
    """Whether the first layer computes keys for the real tokens alone. Otherwise it must do so for the whole batch."""
    keys = next(layer for name, layer in model.named_modules() if name.endswith((".key", ".k", ".k_proj", ".c_attn")))
    with shapes_from(keys) as shapes:
        call(model, batch.data)
    mask = batch.data["attention_mask"]
    assert shapes[0][:-1] in (mask.shape, (mask.sum(), 1), (1, mask.sum()))
    return shapes[0][:-1] != mask.shape


def run_skips_padding(project, config, **options):
    with built(project, config, **options) as trainer:
        return skips_padding(trainer.model, padded_batch(trainer.data_loader))


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_layers_see_only_the_real_tokens(project, kind):
    with built(project, CONFIGS[kind](project.root)) as trainer:
        batch = padded_batch(trainer.data_loader)
        assert type(trainer.model.transformer.get_input_embeddings()) is Embedding
        assert skips_padding(trainer.model.train(), batch)
        assert skips_padding(trainer.model.eval(), batch)


@pytest.mark.parametrize("kind", CONFIGS)
def test_one_switch_leaves_the_stock_model(project, kind):
    with built(project, merge(CONFIGS[kind](project.root), {"trainer": {"fast_paths": False}})) as trainer:
        transformer = trainer.model.transformer
        assert not skips_padding(trainer.model, padded_batch(trainer.data_loader))
    assert not any(type(module).__module__.startswith("options.") for module in transformer.modules())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in transformer.modules())
    assert transformer.config._attn_implementation != layers.ATTENTION


@pytest.fixture
def pretrained(project, topics):
    """The config of a classifier that starts from a folder, and the run that was exported there."""
    config = tiny_classifier.tiny(topics, trainer={"max_steps": 2})
    run = project.train(config).folder
    config["model"]["args"] = {"name": str(project.export(run)[0])}
    return config | {"tokenizer": None}, run


def with_args(config, args):
    return merge(config, {"model": {"args": args}})


@pytest.mark.parametrize("args", [LORA, HALF, LORA | {"dtype": "bfloat16"}, {"keep_layers": [1]}], ids=str)
def test_they_outlast_adapters_frozen_weights_and_fewer_layers(project, pretrained, args):
    config, whole = pretrained
    config = with_args(config, args)
    with built(project, config) as trainer:
        batch = padded_batch(trainer.data_loader)
        assert skips_padding(trainer.model, batch)

    run = project.train_until(1, config).folder
    assert skips_padding(predict.load(run).model, batch)
    assert run_skips_padding(project, config, resume=run)
    assert run_skips_padding(project, config, init=whole)
    assert run_skips_padding(project, config, init=run)
    assert run_skips_padding(project, pretrained[0], init=run)  # which merges an adapter


def test_they_are_taken_after_init_and_on_resume(project, topics):
    config = tiny_classifier.tiny(topics)
    run = project.train_until(1, config).folder
    assert run_skips_padding(project, config, init=run)
    assert run_skips_padding(project, config, resume=run)


@pytest.mark.parametrize("folder", ["options.fast_paths", "options.lora"])
def test_these_tests_notice_a_module_that_is_no_longer_recognised(project, pretrained, folder, monkeypatch):
    monkeypatch.setattr(known_code, "_OUR_MODULES", set(known_code._OUR_MODULES) - {folder})
    monkeypatch.setattr(known_code, "_is_known_class", known_code._is_known_class.__wrapped__)  # without its cache
    assert not run_skips_padding(project, with_args(pretrained[0], HALF))
