"""Small models, loaders, losses and metrics, written the way a user would write them."""

import random
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import data_loader
import model
import train
from base import BaseDataLoader, BaseModel
from trainer import Trainer


class Points:
    """Three classes. Each reading adds noise from all three global generators."""

    def __init__(self, rows, seed, noise, poisoned=()):
        generator = torch.Generator().manual_seed(seed)
        self.x = torch.randn(rows, 4, generator=generator)
        self.y = self.x[:, :3].argmax(1)
        self.x[list(poisoned)] = torch.nan
        self.noise, self.reads = noise, 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.reads += 1
        return self.x[index] + self.noise * (torch.randn(4) + np.random.rand() - random.random()), self.y[index]


class ToyLoader(BaseDataLoader):
    def __init__(
        self,
        batch_size,
        rows=40,
        noise=0.1,
        poisoned=(),
        shuffle=True,
        validation_split=0.0,
        num_workers=0,
        training=True,
        eval_batch_size=None,
    ):
        dataset = Points(rows if training else 101, int(training), noise, poisoned)
        super().__init__(dataset, batch_size, shuffle, validation_split, num_workers, eval_batch_size=eval_batch_size)


class ToyModel(BaseModel):
    def __init__(self, dropout=0.0, width=8, batch_norm=False):
        super().__init__()
        norm = nn.BatchNorm1d(width) if batch_norm else nn.LayerNorm(width)
        self.layers = nn.Sequential(nn.Linear(4, width), norm, nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 3))

    def forward(self, x):
        return self.layers(x)


class ToyFillsInDefaults(ToyModel):
    def __init__(self, settings):
        super().__init__()
        settings["inner"].setdefault("kind", "default")  # as transformers does with rope_parameters


class ToyLayerDrop(BaseModel):
    def __init__(self, scalar=False):
        super().__init__()
        self.layerdrop = 0.5
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.head = nn.Linear(4, 3)
        self.temperature = nn.Parameter(torch.ones([] if scalar else [1]))

    def forward(self, x):
        for block in self.blocks:
            if not self.training or torch.rand([]) >= self.layerdrop:
                x = x + block(x)
        return self.head(x) / self.temperature


class Sequences:
    """Rows with 2, 20 and no targets at all, some of them masked at random."""

    def __init__(self, rows):
        self.lengths = np.array([(2, 20, 5, 5)[index % 4] for index in range(rows)])

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        tokens = torch.randint(1, 9, (self.lengths[index],), generator=torch.Generator().manual_seed(index))
        target = tokens.clone() if len(tokens) != 5 else torch.full_like(tokens, -100)
        return tokens.masked_fill(torch.rand(len(tokens)) < 0.3, 9), target


def pad_sequences(examples):
    tokens, targets = zip(*examples, strict=True)
    pad = nn.utils.rnn.pad_sequence
    return {"tokens": pad(tokens, batch_first=True)}, pad(targets, batch_first=True, padding_value=-100)


class ToyTokenLoader(BaseDataLoader):
    """25 rows to train on, so that the last batch of 6 has one; 101 to validate or test on."""

    def __init__(self, batch_size=None, training=True, **options):
        options["validation_split"] = 101 if training else 0
        super().__init__(Sequences(126 if training else 101), batch_size, collate_fn=pad_sequences, **options)


class ToyTagger(BaseModel):
    """With tied weights, a list of blocks and a parameter that no step uses."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding, self.head, self.unused = nn.Embedding(10, 6), nn.Linear(6, 10), nn.Linear(2, 2)
        self.head.weight = self.embedding.weight
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Dropout(dropout)) for _ in range(2))

    def forward(self, tokens):
        state = self.embedding(tokens)
        for block in self.blocks:
            state = block(state)
        return self.head(state)

    def predict(self, data):
        return (self(**data).argmax(-1) * (data["tokens"] > 0)).sum(1)


class ToyTokenLoss:
    def count(self, target):
        return {"tokens": (target != -100).sum(), "rows": len(target)}

    def __call__(self, output, target):
        tokens = F.cross_entropy(output.flatten(0, 1), target.flatten(), reduction="sum")
        return {"tokens": tokens, "rows": 0.01 * output[:, 0].square().sum()}


class ToyTokenAccuracy:
    def statistics(self, output, target):
        return (output.argmax(-1) == target).sum(), (target != -100).sum()

    def score(self, totals):
        return totals[0] / totals[1]


def toy_checksum(output, target):
    """Changes if a row is repeated, dropped or out of order."""
    return (target.clamp(min=0).sum(1) * torch.arange(1, len(target) + 1)).sum()


class ToyNumpySchedule(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.table, self.curve = np.linspace(1, 0, 9), np.sqrt
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * self.curve(self.table[self.last_epoch]) for rate in self.base_lrs]


class ToyArraySchedule(torch.optim.lr_scheduler.LRScheduler):
    interval = "step"

    def __init__(self, optimizer):
        self.factors = np.ones(1)
        super().__init__(optimizer)

    def get_lr(self):
        self.factors = np.append(self.factors, 0.9)
        return [float(rate * self.factors.prod()) for rate in self.base_lrs]


SCORES = []


def toy_scripted(output, target):
    """The values in SCORES, in turn."""
    if len(target) <= 4:  # the dry run before step 1
        return 0
    value = SCORES.pop(0)
    return value() if callable(value) else value


def toy_steep(output, target, factor=1.0):
    return factor * F.cross_entropy(output.float(), target)


def toy_kinked(output, target):
    """Finite, with a gradient that is not."""
    return (output - output.detach()).abs().sqrt().mean()


class ToyTwoViews(BaseModel):
    """A classifier whose training passes alternate between two outputs: dropout that does not depend on the cut."""

    def __init__(self, tokenizer, label_names):
        super().__init__()
        self.bag = nn.EmbeddingBag(len(tokenizer), len(label_names), padding_idx=tokenizer.pad_token_id)
        self.passes = 0

    def forward(self, input_ids, **_):
        self.passes += self.training
        return self.bag(input_ids) * (3 if self.passes % 2 else 1)


class ToyFeatures(ToyModel):
    """Gives more than its logits, with its first layer frozen."""

    def __init__(self, frozen=False, **options):
        super().__init__(**options)
        self.layers[:2].requires_grad_(not frozen)

    def forward(self, x):
        features = self.layers[:4](x)
        return {"features": features, "logits": self.layers[4](features), "size": features.square().mean(), "no": None}


def toy_logits_loss(output, target):
    return F.cross_entropy(output["logits"], target) + 0.1 * output["size"]


class ToyContrastive(nn.Module):
    """Compares every pair of rows, with a learnt scale. The last term depends on the order of the rows."""

    whole_batch = True

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, output, target):
        features = output["features"]
        same = (target[:, None] == target).float()
        pairs = F.cross_entropy(self.scale * features @ features.T, same / same.sum(1, keepdim=True))
        return pairs + toy_logits_loss(output, target) + 0.1 * features.diff(dim=0).square().sum()


def toy_class_weights(output, target):
    return F.cross_entropy(output, target, torch.tensor([1.0, 5.0, 0.2]))


def toy_token_mean(output, target):
    """A mean over tokens that does not say so."""
    return F.cross_entropy(output.transpose(1, 2), target, reduction="sum") / (target != -100).sum().clamp(min=1)


class Unfreezing(Trainer):
    """At one step only, so that a resumed run must remember it."""

    def train_step(self, micro_batches):
        if self.state.step == 5:
            self.model.requires_grad_(True)
        return super().train_step(micro_batches)


class AddingAGroup(Trainer):
    def epochs(self):
        for epoch in super().epochs():
            if epoch == 2:
                self.model.requires_grad_(True)
                self.optimizer.add_param_group({"params": self.model.layers[:2].parameters(), "lr": 0.05})
            yield epoch


class WithAHead(Trainer):
    """A module outside the model, and a count of its own."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.head = self.stateful["head"] = nn.Linear(8, 1)
        self.optimizer.add_param_group({"params": self.head.parameters()})
        self.stateful["seen"] = {"steps": 0, "history": np.zeros(0)}

    def compute_loss(self, model, batch):
        output, losses = super().compute_loss(model, batch)
        losses["head"] = F.mse_loss(self.head(output["features"])[:, 0], batch.data[:, 0])
        return output, losses

    def train_step(self, micro_batches):
        seen = self.stateful["seen"]
        seen["steps"] += 1
        seen["history"] = np.append(seen["history"], seen["steps"])
        return super().train_step(micro_batches) | {"total": seen["history"].sum()}


class UnequalPasses(Trainer):
    """One process makes a second forward pass, which must not leave it waiting for the other."""

    def compute_loss(self, model, batch):
        output, losses = super().compute_loss(model, batch)
        if model.training and torch.distributed.get_rank() == 1:
            losses["again"] = model(batch.data).square().mean()
        return output, losses


class FailingInOneProcess(Trainer):
    def compute_loss(self, model, batch):
        if self.state.step == 7 and torch.distributed.get_rank() == self.config["trainer"]["failing_rank"]:
            raise ZeroDivisionError
        return super().compute_loss(model, batch)


def trainer(name):
    """A context in which train.py uses this one."""
    return patch.object(train, "Trainer", globals()[name])


def install():
    """Make these count as defined in model/ and data_loader/, with no file written there."""
    for name, value in list(globals().items()):
        if name.lower().startswith("toy"):
            package = data_loader if name.endswith("Loader") else model
            value.__module__ = package.__name__
            setattr(package, name, value)


install()  # also in a spawned worker, which imports this file to unpickle the data set


def toy_surprise(output, target):
    """The loss under another name, so that a run may take its highest for the best."""
    return F.cross_entropy(output, target)
