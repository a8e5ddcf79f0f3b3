"""A masked LM's validation loss beside that of the training text's unigram distribution.

Both are taken over the positions replaced by the mask token, where the model cannot copy its input.
Run from the project's folder: python -m benchmarks.masked_lm_baseline -r RUN
"""

import argparse

import numpy as np
import torch
import torch.nn.functional as F

import data_loader as module_data
import model as module_model
from parse_config import ConfigParser
from utils.run.checkpoint import load_weights


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-r", "--resume", required=True)
    parser.add_argument("--set", action="append")
    config = ConfigParser.from_args(parser, training=False)
    assert config.checkpoint
    loader = config.init_obj("data_loader", module_data)
    model = config.init_obj("model", module_model).eval()
    load_weights(model, config.checkpoint)

    # Add-one smoothing, over the tokens that can be chosen.
    counts = (np.bincount(loader.dataset.rows.tokens, minlength=len(loader.tokenizer)) + 1) * loader.masker.ordinary
    unigram = -torch.from_numpy(counts / counts.sum()).log()
    ours = baseline = positions = 0.0
    for data, target in loader.split_validation():
        masked = data["input_ids"][data["positions"]] == loader.tokenizer.mask_token_id
        labels = target[data["positions"]][masked]
        ours += F.cross_entropy(model(**data)[masked], labels, reduction="sum").item()
        baseline += unigram[labels].sum().item()
        positions += len(labels)
    print(f"{positions:,.0f} masked positions: model {ours / positions:.3f}, unigram {baseline / positions:.3f} nats")


if __name__ == "__main__":
    main()
