"""ConfigParser: load a config, override and check it, and build the objects that it names."""

import argparse
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from base.experiment import Experiment
from utils.config.command_line import Option, changes_from, parse_arguments
from utils.config.lookup import Definition, check_extra
from utils.config.read import read_config
from utils.errors import UserError
from utils.text.files import local_path


class ConfigParser(Experiment):
    """ConfigParser(config, resume=None, modification=None, run_id=None, *, init, debug, training, extra)

    config["key"]                       a value, which may be changed until the trainer is built
    config.init_obj("key", module, ...) builds the class that the entry names: see base/builder.py
    config.save_dir                     the run folder, made when first asked for: see base/experiment.py
    config.get_logger("name")           writes to the terminal and to this run's train.log
    """

    @classmethod
    def from_args(
        cls,
        parser: argparse.ArgumentParser | argparse.Namespace,
        options: Sequence[Option] = (),
        argv: Sequence[str] | None = None,
        training: bool = True,
    ) -> Self:
        """Each of `options` has `flags`, `type` and `target`: a flag of your own that sets that path."""
        args = parse_arguments(parser, options, argv)
        if args.get("device") is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = args["device"]
        config = None
        if args.get("config"):
            config = read_config(args["config"])
        return cls(
            config,
            args.get("resume"),
            changes_from(args, options, training),
            args.get("run_id"),
            init=args.get("init"),
            debug=bool(args.get("debug")),
            training=training,
        )

    @classmethod
    def for_training(
        cls,
        config: str | Path | Mapping[str, object] | Self | None,
        changes: Mapping[str, object] | None,
        run_id: str | None,
        extra: Sequence[Definition],
        resume: str | Path | None,
        init: str | Path | None,
        debug: bool,
    ) -> Self:
        """Make one from the arguments of train()."""
        if not isinstance(changes, Mapping | None):
            raise UserError('changes must be a dict of dotted paths, such as {"trainer.epochs": 3}.')

        if isinstance(config, ConfigParser):
            if resume or init or debug:
                raise UserError("Give resume, init and debug to the ConfigParser itself.")
            extra = check_extra(extra, config.extra)
            if not changes and not run_id:
                config.extra = extra
                return config
            config.close()
            resume = config.resume_from
            if not resume:
                run_id, init, debug = run_id or config.run_id, config.init, config.debug
            config = config.config
        elif isinstance(config, str | Path):
            if local_path(config).is_dir() or local_path(config).suffix == ".pth":
                raise UserError(f"{config} is not a config. To continue a run, use train(resume={str(config)!r}).")
            config = read_config(config)
        elif config is None and not resume:
            raise UserError("Give train() a config, or resume=CHECKPOINT_OR_RUN_FOLDER.")
        return cls(config, resume, changes, run_id, init=init, debug=debug, extra=extra)
