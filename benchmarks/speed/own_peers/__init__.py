"""Workloads that have peers of their own, one module each. A module has:

- `TRAINERS`, a list of names with "firelighter" first;
- `prepare(args, folder)`, which returns a job as JSON data, with the number of timed `tokens`;
- `run(job, trainer)`, which returns what `time_steps` does, and `tokens` too if trainers differ in those.
"""
