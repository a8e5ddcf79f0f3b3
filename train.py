"""Train a model: python train.py -c config.json. Continue a run: python train.py -r saved/ckpt.pth."""

import argparse
import sys
from collections import namedtuple
from collections.abc import Sequence

import torch

import data_loader as module_data
import export
import model as module_model
from parse_config import ConfigParser
from trainer import Trainer
from utils.errors import ConfigError, run_script
from utils.hardware.devices import prepare_device
from utils.publish import hub

Option = namedtuple("Option", "flags type target")
OPTIONS = [
    Option(["--lr", "--learning_rate"], float, "optimizer.args.lr"),
    Option(["--bs", "--batch_size"], int, "data_loader.args.batch_size"),
]


def train(config: ConfigParser) -> None:
    schedulers = [module_model, torch.optim.lr_scheduler]
    config.check_types(data_loader=module_data, model=module_model, optimizer=torch.optim, lr_scheduler=schedulers)
    device, _ = prepare_device(config["n_gpu"])

    data_loader = config.init_obj("data_loader", module_data)
    valid_data_loader = data_loader.split_validation() if hasattr(data_loader, "split_validation") else None
    test_data_loader = config.init_test_loader(module_data) if config.settings.test_period or config.debug else None
    if config.settings.test_period and test_data_loader is None:
        raise ConfigError("trainer.test_period needs test data: add data_loader.data_files.test.")

    criterion = config.init_loss(module_model)
    metrics = config.init_metrics(module_model)
    config.init_metrics(module_model, "metrics", "test_metrics")  # a slip in these should not wait for test.py
    model = config.init_obj("model", module_model)
    optimizer = config.init_obj("optimizer", torch.optim, model)
    lr_scheduler = config.init_obj("lr_scheduler", schedulers, optimizer)

    trainer = Trainer(
        model,
        criterion,
        metrics,
        optimizer,
        config=config,
        device=device,
        data_loader=data_loader,
        valid_data_loader=valid_data_loader,
        test_data_loader=test_data_loader,
        lr_scheduler=lr_scheduler,
    )
    trainer.train()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-c", "--config", help="a JSON config")
    parser.add_argument("-r", "--resume", metavar="CKPT", help="a checkpoint or run folder to continue")
    parser.add_argument("-d", "--device", metavar="0,1", help="the GPUs that may be used")
    parser.add_argument("--data", metavar="FILE", help="train on this one file, holding out a tenth")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="override, such as trainer.epochs=3")
    parser.add_argument("--run-id", metavar="ID", help="name the run folder; an unfinished run there continues")
    parser.add_argument("--init", metavar="CKPT", help="start a new run from this checkpoint's weights")
    parser.add_argument("--debug", action="store_true", help="run every stage on a few batches")
    with ConfigParser.from_args(parser, OPTIONS, argv) as config:
        push = None if config.debug else config.settings.push_to_hub
        push = {"repo": push} if isinstance(push, str) else push
        if push:
            hub.check_can_push(push["repo"], "trainer.push_to_hub")
        train(config)
    if push:
        source = config.save_dir if config.save_dir.exists() else config.resume
        export.main(["-r", str(source), "--push", push["repo"], *["--public"] * push.get("public", False)])


if __name__ == "__main__":
    sys.exit(run_script(main))
