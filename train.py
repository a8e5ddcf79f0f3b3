"""Train a model: python train.py -c config.json. Continue a run: python train.py -r saved/ckpt.pth."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from utils.config.command_line import Option, training_on, with_options

# Flags of your own, each short for --set TARGET=VALUE.
OPTIONS = [
    Option(["--lr", "--learning_rate"], float, "optimizer.args.lr"),
    Option(["--bs", "--batch_size"], int, "data_loader.args.batch_size"),
]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-c", "--config", help="a JSON config")
    parser.add_argument("-r", "--resume", metavar="CKPT", help="a checkpoint or run folder to continue")
    parser.add_argument("-d", "--device", metavar="0,1", help="the GPUs that may be used")
    parser.add_argument("--data", metavar="FILE", help="train on this one file, holding out a tenth")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="override, such as trainer.epochs=3")
    parser.add_argument("--run-id", metavar="ID", help="name the run folder; an unfinished run there continues")
    parser.add_argument("--init", metavar="CKPT", help="start a new run from this checkpoint's weights")
    parser.add_argument("--debug", action="store_true", help="run every stage on a few batches")
    return parser


if __name__ == "__main__":  # --help and a wrong flag are answered here, as the imports below take seconds
    with_options(make_parser(), OPTIONS).parse_args()

# ruff: noqa: E402
import torch

import data_loader as module_data
import export
import model as module_model
from base import BaseTrainer
from base.base_data_loader import as_loader
from base.inference import seen_keys
from data_loader.memory import data_files
from data_loader.text_loader import TextLoader
from model.head_fit import MOST_ROWS, fit_head
from parse_config import ConfigParser
from trainer import Trainer
from utils.config.lookup import Definition
from utils.config.paths import value_at
from utils.errors import ConfigError, run_script
from utils.hardware.devices import prepare_device
from utils.hardware.tuning import tune_process
from utils.isolation import isolated
from utils.log import log
from utils.options import has_option, load_option
from utils.run.result import TrainResult, read_result


def build_trainer(config: ConfigParser) -> Trainer:
    """Each init_obj builds the class that the config names under that key, with its args."""
    optimizers = [torch.optim, module_model]
    schedulers = [module_model, torch.optim.lr_scheduler]
    config.check_types(data_loader=module_data, model=module_model, optimizer=optimizers, lr_scheduler=schedulers)
    trainer_class = config.trainer_class(Trainer)  # Trainer, unless the config asks for a subclass
    config.open_run()
    device, _ = prepare_device(config["n_gpu"])

    # An older checkpoint does not list the rows that it has seen, so its data is read.
    if config.init_checkpoint and "seen" not in config.init_checkpoint:
        parent = ConfigParser(None, config.init, training=False, extra=config.extra)
        config.init_checkpoint["seen"] = torch.tensor(seen_keys(parent, module_data))

    # The loader comes first, as the rest are given what it learns from the data, such as the label names.
    data_loader = as_loader(config.init_obj("data_loader", module_data), config["seed"])
    if config.debug:
        log.info("%s", data_loader.show_example())
    valid_data_loader = data_loader.split_validation()

    # A new run reads its test files now, so that a fault in them does not wait for the end of training.
    test_data_loader = None
    has_test_files = value_at(config.config, "data_loader.data_files.test")
    if isinstance(data_loader, TextLoader):  # whose training folder or file may hold them
        has_test_files = "test" in data_loader.files.patterns
    if config.settings.test_period or config.debug or (has_test_files and not config.checkpoint):
        test_data_loader = config.init_test_loader(module_data)
    if config.settings.test_period and test_data_loader is None:
        raise ConfigError("trainer.test_period needs test data: add data_loader.data_files.test.")

    if has_option("statistics") and not config.checkpoint:
        load_option("statistics").describe_data(train=data_loader, valid=valid_data_loader, test=test_data_loader)

    criterion = config.init_loss(module_model)
    metrics = config.init_metrics(module_model)
    test_metrics = config.init_metrics(module_model, "metrics", "test_metrics")[len(metrics) :]

    model = config.init_obj("model", module_model)
    if config.checkpoint:
        config.fitted_head = config.checkpoint.get("fitted_head")
    elif config.fits_head:
        data_loader.micro_limits = config.micro_limits_on(device.type)
        config.fitted_head = fit_head(model, data_loader, criterion, device, 64 if config.debug else MOST_ROWS)
    optimizer = config.init_obj("optimizer", optimizers, model)
    train_data_loader = config.trainer_class(BaseTrainer).prepare_loader(config, data_loader, device)
    lr_scheduler = config.init_obj("lr_scheduler", schedulers, optimizer)

    trainer = trainer_class(
        model,
        criterion,
        metrics,
        optimizer,
        config=config,
        device=device,
        data_loader=train_data_loader,
        valid_data_loader=valid_data_loader,
        test_data_loader=test_data_loader,
        lr_scheduler=lr_scheduler,
    )
    trainer.test_metrics = test_metrics  # only to try them out, long before test.py
    return trainer


def train(
    config: str | Path | Mapping[str, object] | ConfigParser | None = None,
    changes: Mapping[str, object] | None = None,
    *,
    data: object = None,
    run_id: str | None = None,
    extra: Sequence[Definition] = (),
    resume: str | Path | None = None,
    init: str | Path | None = None,
    debug: bool = False,
) -> TrainResult:
    """Train from Python: train("config.json", {"optimizer.args.lr": 1e-4}, extra=[my_loss]).

    `data` is a path or a table in memory, or a dict of those by split.
    `extra` lists classes and functions of your own that the config names. The rest are train.py's flags.
    """
    if data is not None:
        changes = training_on(data_files(data)) | dict(changes or {})
    with isolated():  # which leaves the caller's random generators and logging as they were
        with ConfigParser.for_training(config, changes, run_id, extra, resume, init, debug) as parser:
            push = None
            if parser.settings.push_to_hub and not parser.debug:
                push = load_option("hub").export_flags(parser.settings)  # which checks the login before training
            trainer = build_trainer(parser)
            trainer.train()
        result = read_result(trainer.checkpoints.run, parser.resume)
        del trainer  # to make room for the best weights
        if push:
            export.main(["-r", str(result.best), *push], parser.extra)
    return result


def main(argv: Sequence[str] | None = None) -> None:
    with ConfigParser.from_args(make_parser(), OPTIONS, argv) as config:
        tune_process(config["n_gpu"])  # for speed: mainly its memory allocator
        train(config)


if __name__ == "__main__":
    sys.exit(run_script(main))
