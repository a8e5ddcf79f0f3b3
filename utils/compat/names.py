"""Where each released name is now."""

_OLD = "utils.compat.functions"

MOVED_MODULES = {
    "utils.arguments": ["utils.config.arguments"],
    "utils.batching": ["base.batching"],
    "utils.binding": ["utils.config.binding"],
    "utils.builder": ["utils.config.builder"],
    "utils.checkpoint": ["utils.run.checkpoint", "utils.config.weights"],
    "utils.config_check": ["utils.config.check", "utils.config.schema"],
    "utils.config_file": ["utils.config.read"],
    "utils.description": ["utils.run.description"],
    "utils.devices": ["utils.hardware.devices", "utils.hardware.tuning"],
    "utils.hub": ["utils.publish.hub"],
    "utils.lookup": ["utils.config.lookup"],
    "utils.losses": [],
    "utils.model_card": ["utils.publish.model_card"],
    "utils.monitor": ["utils.run.monitor"],
    "utils.optimizer": ["utils.hardware.gradients"],
    "utils.parallel": ["utils.hardware.parallel", "utils.hardware.strategy"],
    "utils.processes": ["utils.hardware.processes"],
    "utils.progress": ["utils.run.progress"],
    "utils.provenance": ["utils.run.provenance"],
    "utils.report": ["utils.publish.report", "utils.publish.charts"],
    "utils.resume": ["utils.run.resume"],
    "utils.run_folder": ["utils.run.folder"],
    "utils.run_log": ["utils.run.logs"],
    "utils.schedule": ["utils.run.schedule", "utils.config.schedulers"],
    "utils.sections": ["utils.publish.sections"],
    "utils.sharding": ["utils.hardware.sharding"],
    "utils.signals": ["utils.run.signals"],
    "utils.spreadsheet": ["utils.publish.spreadsheet"],
    "utils.start": ["utils.run.start"],
    "utils.trackers": ["utils.run.trackers"],
}

# By module, the names that are not simply in its successor.
MOVED_NAMES = {
    "trainer.trainer": {"MAX_BAD_STEPS": "base.base_trainer:MAX_BAD_STEPS"},
    "utils": {"prepare_device": "utils.hardware.devices:prepare_device"},
    "utils.batching": {"share_out": "base.batching:shard_batch"},
    "utils.binding": {"Offers": "utils.config.binding:Defaults"},
    "utils.devices": {"set_deterministic": f"{_OLD}:set_deterministic"},
    "utils.files": {"try_lock": f"{_OLD}:try_lock"},
    "utils.losses": {
        "Loss": "base.contracts:Loss",
        "add": "utils.run.state:add_by_name",
        "loss_counts": "trainer.losses:loss_counts",
        "loss_means": "utils.run.state:loss_means",
        "loss_sums": f"{_OLD}:loss_sums",
    },
    "utils.optimizer": {"parameter_groups": f"{_OLD}:parameter_groups"},
    "utils.processes": {
        "add_up": "utils.hardware.processes:all_reduce_sum",
        "gather": "utils.hardware.processes:all_gather",
        "largest": "utils.hardware.processes:all_reduce_max",
        "on_main": "utils.hardware.processes:run_on_rank_zero",
    },
    "utils.progress": {"print_summary": f"{_OLD}:print_summary"},
    "utils.run_log": {"rewind_logs": f"{_OLD}:rewind_logs"},
}

# By class: attributes, methods and arguments.
RENAMED_MEMBERS = {
    "BaseDataLoader": {"fill_up": "pad_micro_batches"},
    "Binding": {"offers": "defaults"},
    "Found": {"home": "run_dir"},
    "RunFolder": {"whole": "load_intact"},
    "RunState": {"settled": "validated", "stale": "bad_validations"},
    "Schedule": {"base_rates": "base_lrs", "rate_changed": "lr_changed", "watches": "plateau_mode"},
}

# By class, another whose methods it gets.
OLD_METHODS = {
    "BaseTrainer": "utils.compat.trainers:OldBaseTrainer",
    "TrainerSettings": "utils.compat.settings:OldTrainerSettings",
}
