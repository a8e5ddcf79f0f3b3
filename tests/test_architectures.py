"""The saved model is the one that was trained, whatever the architecture: reload, resume, --init and export."""

import json
import shutil

import pytest
import tiny_classifier as classification
import torch
import transformers
from safetensors.torch import load_file
from support import FILLER, WORDS, assert_same_run, last, load, write_topics
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import data_loader as module_data
import model as module_model
import train
from base.weights import load_weights
from parse_config import ConfigParser
from recipes.generation.tests import tiny as generation
from recipes.masked_lm.tests import tiny as masked_lm
from utils.config.read import merge
from utils.errors import CheckpointError

AUTO = {
    "classifier": transformers.AutoModelForSequenceClassification,
    "masked": transformers.AutoModelForMaskedLM,
    "causal": transformers.AutoModelForCausalLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
}
ENCODERS = """albert bert big_bird camembert convbert data2vec-text deberta deberta-v2 distilbert electra ernie esm
    eurobert flaubert fnet funnel ibert layoutlm longformer megatron-bert mobilebert modernbert mpnet nomic_bert
    nystromformer rembert roberta roberta-prelayernorm roformer squeezebert xlm xlm-roberta xlm-roberta-xl yoso"""
KINDS = {
    "seq2seq": """bart bigbird_pegasus blenderbot blenderbot-small led longt5 m2m_100 marian mbart mt5 mvp nllb-moe
        pegasus pegasus_x plbart prophetnet switch_transformers t5 t5gemma umt5""",
    "classifier": f"{ENCODERS} bart bloom canine gemma2 gpt2 llama mbart mixtral openai-gpt opt qwen3 t5 xlnet",
    "masked": ENCODERS,
    "causal": """afmoe biogpt bloom codegen cohere ctrl ernie4_5_moe falcon falcon_h1 gemma gemma2 gemma3_text glm4 gpt2
        gpt_bigcode gpt_neox gptj granite llama mamba mamba2 mistral mixtral mpt olmo olmo2 opt phi phi3 qwen2 qwen3
        qwen3_moe smollm3 stablelm starcoder2 xglm""",
}
# One for each way in which from_config and from_pretrained differ, and for each recipe.
QUICK = ["seq2seq-t5-untied", "seq2seq-marian-tied", "masked-bert-untied", "classifier-roformer", "causal-mamba2-tied"]

# Each field that an architecture has is set to the value before it.
SIZES = [
    (16, "hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim pooler_hidden_size"),
    (16, "input_embedding_size output_embedding_size true_hidden_size intra_bottleneck_size"),
    (32, "intermediate_size d_ff ffn_dim n_inner hidden_dim d_inner dff encoder_ffn_dim decoder_ffn_dim"),
    (32, "moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size"),
    (1, "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers"),
    (1, "num_encoder_layers num_decoder_layers"),
    (2, "num_attention_heads num_heads n_head n_heads attention_heads encoder_attention_heads decoder_attention_heads"),
    (2, "num_encoder_attention_heads num_decoder_attention_heads num_key_value_heads"),
    (2, "num_experts num_local_experts moe_num_experts num_experts_per_tok moe_k"),
    (8, "head_dim d_kv d_head"),
    (4, "rotary_dim attention_window"),
    (64, "max_position_embeddings n_positions vocab_size decoder_vocab_size"),
    (0, "pad_token_id pad_index"),
    (2, "bos_token_id cls_token_id"),
    (3, "eos_token_id sep_token_id"),
]
GEMMA_PART = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
OWN_FIELDS = {
    "afmoe": {"num_hidden_layers": 2},  # its first has no experts
    "ernie4_5_moe": {"num_hidden_layers": 2},
    # BigBird would make new layers at its first short batch, whose random numbers a resumed run draws at another step.
    "big_bird": {"attention_type": "original_full"},
    "bigbird_pegasus": {"attention_type": "original_full"},
    "canine": {"num_hash_buckets": 64, "downsampling_rate": 2},
    "distilbert": {"sinusoidal_pos_embds": True},
    "falcon_h1": {"mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8},
    "funnel": {"block_sizes": [1, 1]},
    "mamba2": {"num_heads": 4, "n_groups": 1, "state_size": 4, "chunk_size": 8},
    "t5gemma": {"encoder": GEMMA_PART, "decoder": GEMMA_PART},
    "xlm": {"sinusoidal_embeddings": True},
}


def cases():
    for task, kinds in KINDS.items():
        for kind in kinds.split():
            for head in [None] if task == "classifier" else ["tied", "untied"]:
                name = "-".join(filter(None, [task, kind, head]))
                marks = [] if name in QUICK else [pytest.mark.exhaustive]
                if name == "masked-funnel-tied":
                    reason = "transformers zeroes the pad token's embedding when it loads the export"
                    marks.append(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
                yield pytest.param(task, kind, head, id=name, marks=marks)


def word_tokenizer():
    special = {"pad": "<pad>", "unk": "<unk>", "bos": "<s>", "eos": "</s>", "mask": "<mask>"}
    words = [*special.values(), *FILLER, *(word for topic in WORDS.values() for word in topic), "in", "answer", ":"]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 2), ("</s>", 3)])
    roles = {f"{role}_token": token for role, token in special.items()}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)


def save_random(folder, task, kind, head=None, **changes):
    """A tiny model, as a pretrained one would be published. Returns the config that starts from it."""
    config_class = transformers.CONFIG_MAPPING[kind]
    defaults = config_class().to_dict()
    fields = {name: size for size, names in SIZES for name in names.split() if name in defaults}
    if defaults.get("is_encoder_decoder"):
        fields["decoder_start_token_id"] = 0
    if task == "classifier":
        fields["id2label"] = dict(enumerate(WORDS))
    else:
        fields["tie_word_embeddings"] = head == "tied"

    torch.manual_seed(0)
    model = AUTO[task].from_config(config_class(**fields | OWN_FIELDS.get(kind, {}) | changes))
    if head == "untied":  # T5's config ties it whatever it is told, so this is how Flan-T5 comes
        layer = model.get_output_embeddings()
        layer.weight = torch.nn.Parameter(torch.randn_like(layer.weight) * 0.2)
    model.save_pretrained(folder / "model")
    word_tokenizer().save_pretrained(folder / "tokenizer")

    if task == "classifier":
        config = classification.tiny(write_topics(folder))
    elif task == "masked":
        config = masked_lm.tiny(masked_lm.write_corpus(folder))
    else:
        config = generation.tiny(generation.write_pairs(folder), "t5")
        config = merge(config, {"model": {"args": {"generation": {"max_new_tokens": 2}}}})
    valid = config["data_loader"]["data_files"]["valid"]
    config["tokenizer"] = str(folder / "tokenizer")
    config["model"]["args"] |= {"name": str(folder / "model"), "architecture": None}
    short = {"epochs": None, "max_steps": 3, "log_every": 1, "monitor": "min val_loss"}
    return merge(config, {"data_loader": {"data_files": {"test": valid}}, "trainer": short})


def build(config=None, checkpoint=None):
    with ConfigParser(config, checkpoint, training=False) as parser:
        parser.init_obj("data_loader", module_data)
        model = parser.init_obj("model", module_model)
        if checkpoint:
            load_weights(model, parser.checkpoint)
        return model.eval()


def logits(transformer):
    ids = torch.tensor([[2, 7, 8, 9, 10, 11, 12, 3], [2, 7, 8, 13, 3, 0, 0, 0]])
    inputs = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    if transformer.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    with torch.no_grad():
        return transformer(**inputs).logits


def ties(model):
    names = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return sorted(names.values())


def as_format_1(folder):
    """That release stored the same weights and optimizer, with no word on what was frozen."""
    for path in folder.glob("*.pth"):
        torch.save(load(path) | {"frozen": None}, path)


@pytest.mark.parametrize(("task", "kind", "head"), list(cases()))
@pytest.mark.quick_cases(2)
def test_the_saved_model_is_the_one_that_was_trained(project, task, kind, head):
    config = save_random(project.root, task, kind, head)
    first = build(config)
    stock = AUTO[task].from_pretrained(project.root / "model")
    torch.testing.assert_close(logits(first.transformer), logits(stock))
    assert first.starts_trained

    run = project.train(config).folder
    checkpoint = run / "checkpoint-step3.pth"
    trained = load(checkpoint)
    loss = pytest.approx(trained["scores"]["val_loss"], rel=1e-6)
    assert json.loads(project.run("test", "-r", checkpoint).out)["loss"] == loss
    reloaded = build(checkpoint=checkpoint)
    assert ties(reloaded) == ties(first)
    assert [p.requires_grad for p in reloaded.parameters()] == [p.requires_grad for p in first.parameters()]

    stopped = project.train_until(1, config).folder
    shutil.copytree(stopped, project.root / "stopped")
    project.train("-r", stopped)
    assert_same_run(stopped, run)
    shutil.rmtree(stopped)
    as_format_1(shutil.move(project.root / "stopped", stopped))
    project.train("-r", stopped)
    assert_same_run(stopped, run)

    again = last(project.train(config, "--init", checkpoint, "--lr", 0, "--set", "trainer.max_steps=1").folder)
    assert again["scores"]["val_loss"] == loss

    project.run("export", "-r", checkpoint, "-o", project.root / "exported")
    exported = AUTO[task].from_pretrained(project.root / "exported")
    tensors = {f"transformer.{name}": value for name, value in exported.state_dict().items()}
    torch.testing.assert_close(tensors, trained["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(logits(exported), logits(reloaded.transformer))


def test_what_a_config_freezes_stays_frozen_in_a_run_that_began_from_one(project):
    config = save_random(project.root, "classifier", "roformer")
    config["model"]["args"] |= {"name": None, "architecture": classification.TINY_BERT | {"model_type": "roformer"}}
    run = project.train(config).folder
    assert last(run)["frozen"] == ["transformer.roformer.encoder.embed_positions.weight"]
    stopped = project.train_until(1, config).folder
    as_format_1(stopped)
    project.train("-r", stopped)
    assert_same_run(stopped, run)
    assert last(stopped)["frozen"] == last(run)["frozen"]


@pytest.mark.parametrize("when", ["in the constructor, if pretrained", "after the optimizer is built"])
def test_a_run_that_freezes_parameters_itself_resumes(project, monkeypatch, when):
    class Frozen(train.Trainer):
        def __init__(self, model, *args, **kwargs):
            model.transformer.base_model.embeddings.requires_grad_(False)
            super().__init__(model, *args, **kwargs)

    if when == "after the optimizer is built":
        monkeypatch.setattr(train, "Trainer", Frozen)
    else:  # which only a pretrained start calls
        monkeypatch.setattr(
            "model.model.TextClassifier.adapt_weights",
            lambda self: self.transformer.base_model.embeddings.requires_grad_(False),
        )
    config = save_random(project.root, "classifier", "roformer")
    run = project.train(config).folder
    stopped = project.train_until(1, config).folder
    project.train("-r", stopped)
    assert_same_run(stopped, run)
    name = "roformer.embeddings.word_embeddings.weight"
    pretrained = load_file(project.root / "model/model.safetensors")
    assert torch.equal(last(stopped)["state_dict"][f"transformer.{name}"], pretrained[name])


def test_loading_fails_if_a_tensor_does_not_end_up_as_stored():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    stored = {name: value.clone() for name, value in model.state_dict().items()}
    model[1].weight = model[0].weight
    with pytest.raises(CheckpointError, match=r"0\.weight differs"):
        load_weights(model, {"state_dict": stored})
