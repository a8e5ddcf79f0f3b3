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
from base.inference import Inference
from parse_config import ConfigParser


def _unigram_losses(tokens: np.ndarray, ordinary: np.ndarray) -> torch.Tensor:
    """Each id's negative log probability, with add-one smoothing over the `ordinary` ids, which can be chosen."""
    counts = np.bincount(tokens, minlength=len(ordinary)) + 1
    counts[~ordinary] = 0
    probabilities = torch.from_numpy(counts / counts.sum())
    return -probabilities.log()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-r", "--resume", required=True)
    parser.add_argument("--set", action="append")
    config = ConfigParser.from_args(parser, training=False)
    loader = config.init_obj("data_loader", module_data)
    model = Inference(config, module_model, torch.device("cpu")).model

    unigram_losses = _unigram_losses(loader.dataset.rows.tokens, loader.masker.ordinary)
    model_loss = 0.0
    unigram_loss = 0.0
    count = 0
    for data, target in loader.split_validation():
        # The model gives logits for every chosen position. Keep those that show the mask token.
        chosen = data["positions"]
        masked = data["input_ids"][chosen] == loader.tokenizer.mask_token_id
        logits = model(**data)[masked]
        labels = target[chosen][masked]
        model_loss += F.cross_entropy(logits, labels, reduction="sum").item()
        unigram_loss += unigram_losses[labels].sum().item()
        count += len(labels)
    print(f"{count:,} masked positions: model {model_loss / count:.3f}, unigram {unigram_loss / count:.3f} nats")


if __name__ == "__main__":
    main()
