"""One table that every recipe can read. Each text has a word of its own, by which its row is found in a batch."""

import random

import trials
from support import write_csv

import data_loader as module_data
from parse_config import ConfigParser
from utils.config.read import merge
from utils.pretrained import UntrainedTokenizer
from utils.text.tokenizers import fit_tokenizer

COLUMNS = ["text", "other", "label", "target", "group", "query_id", "title", "abstract", "position", "click"]
COLUMNS += ["spans"]
FIRST_ID = 5  # of the marks, after the special tokens
MARKS = 300
VOCABULARY = [f"m{number:03}" for number in range(MARKS)] + ["x", "y", "z"]

# For each recipe, the loader's arguments in each variant.
VARIANTS = {
    "classification": {"classification": {}},
    "generation": {"generation": {"max_target_length": 3}, "generation_merged": {"merge_references": True}},
    "masked_lm": {"masked_lm": {"mask_split": [0, 0, 1], "batch_size": 3}},  # that split leaves the marks visible
    "decoder_pretraining": {"decoder": {}},
    "infilling": {"infilling": {}, "infilling_joined": {"join_sentences": True, "max_length": 5}},
    "ranking": {"ranking": {"query_column": "text", "objective": "naive_pointwise", "score_trained_rows": False}},
    "tagging": {"tagging": {"span_column": "spans"}},
}
RECIPE_OF = {variant: recipe for recipe in trials.NAMES for variant in VARIANTS.get(recipe, {})}
BUILT_IN = [variant for variant, recipe in RECIPE_OF.items() if variant == recipe]
TEXT_SETTING = {"generation": "input_column", "ranking": "query_column"}


def row(mark, group=None):
    """Its `other` column is the text of the next row."""
    return {
        "text": f"m{mark:03} x y",
        "other": f"m{mark + 1:03} x y",
        "label": random.Random(mark).choice("abc"),
        "target": "z",
        "group": mark // 4 if group is None else group,
        "title": "x",
        "abstract": "y",
        "position": 1,
        "click": 1,
        "spans": '[[5, 6, "letter"]]',
    }


class Marked:
    def __init__(self, root, variant):
        self.recipe = RECIPE_OF[variant]
        self.file = root / "rows.csv"
        tokenizer = fit_tokenizer(UntrainedTokenizer("word", {"min_frequency": 1}), lambda: VOCABULARY)
        tokenizer.save_pretrained(root / "tokenizer")
        args = {"data_dir": str(root), "validation_split": 0.25, **VARIANTS[self.recipe][variant]}
        files = {"train": self.file.name, "valid": None, "test": None}
        config = next(iter(trials.configs_of(self.recipe, root).values()))
        self.config = merge(config, {"data_loader": {"args": args, "data_files": files}})
        self.config["tokenizer"] = str(root / "tokenizer")

    def write(self, rows, columns=COLUMNS, file=None):
        table = [[{"query_id": number, **row}[name] for name in columns] for number, row in enumerate(rows)]
        return write_csv(file or self.file, table, columns)

    def config_with(self, **args):
        return merge(self.config, {"data_loader": {"args": args}})

    def loader(self, checkpoint=None, config=None, **args):
        parser = ConfigParser(config or self.config_with(**args), training=False)
        parser.checkpoint = checkpoint
        return parser.init_obj("data_loader", module_data)

    def checkpoint(self, loader, record=None):
        """The parts of one that bear on the split."""
        held_out = record or loader.held_out_record
        return {"config": self.config, "data_files": loader.fingerprints(), "held_out": held_out}


def marks_in(data):
    ids = data["tokens"] if "tokens" in data else data["input_ids"]
    return [mark for mark in (ids.flatten() - FIRST_ID).tolist() if 0 <= mark < MARKS]


def sides(loader):
    """The marks that it trains on, and those that it validates on."""
    return [{mark for data, _ in part for mark in marks_in(data)} for part in (loader, loader.split_validation())]
