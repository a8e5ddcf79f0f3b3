"""One sweep.py at work: it checks the settings, and then takes runs until none is left to anyone."""

import functools
import tempfile
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

from options.sweeps.claims import Claims
from options.sweeps.folder import Result, SweepFolder
from options.sweeps.plan import Goal, Run, Setting
from options.sweeps.processes import Outcome, Processes
from utils.errors import Diverged, Interrupted, RunError, UserError
from utils.log import log, warn_once
from utils.publish.sections import number_text
from utils.run.folder import RunFolder
from utils.run.signals import StopRequest

POLL = 1  # seconds between looks at what other workers have done


class Worker:
    def __init__(self, folder: SweepFolder, goal: Goal, processes: Processes) -> None:
        self.folder = folder
        self.goal = goal
        self.processes = processes
        self.claims = Claims(folder.records / "claims")
        self.stop = StopRequest()
        self.data: dict[Path, dict[str, str]] = {}  # what `check` has found
        self._started: dict[str, tuple[Setting, Run]] = {}
        self._killed_once: set[str] = set()

    def __enter__(self) -> "Worker":
        self.stop.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        try:
            self.processes.stop_all()
            for run_id in self._started:
                self.claims.release(run_id)
        finally:
            self.stop.__exit__()

    def _stop_if_signalled(self) -> None:
        if self.stop.number:
            log.warning("Stopped by a signal. The same command goes on from here.")
            raise Interrupted(self.stop.number)

    # Checking

    def check(self, settings: Sequence[Setting], try_run: Callable[[Run], dict[str, str]]) -> None:
        """`try_run` builds all that a run needs, and returns the sha256 of each of its data files."""
        waiting = [setting for setting in settings if not all(map(self.folder.result, setting.runs))]
        # Finished ones too, where that is the only way to see whether their data has changed.
        by_data = {self.folder.data_record(setting.runs[0]): setting for setting in [*settings, *waiting]}
        waiting += [setting for setting in by_data.values() if setting not in waiting]
        log.info("Checking %d setting(s).", len(waiting))
        by_id = {setting.runs[0].id: setting for setting in waiting}
        with tempfile.TemporaryDirectory() as scratch:
            while waiting or self.processes.running:
                while waiting and self.processes.free:
                    run = waiting.pop(0).runs[0]
                    self.processes.start(run.id, functools.partial(try_run, run), Path(scratch, run.id))
                outcomes = self.processes.ended(POLL)
                self._stop_if_signalled()
                for run_id, outcome in outcomes.items():
                    self._judge_check(by_id[run_id], outcome, Path(scratch, run_id))

    def _judge_check(self, setting: Setting, outcome: Outcome, log_file: Path) -> None:
        for line in log_file.read_text(encoding="utf-8", errors="replace").splitlines():
            if line.startswith("warning: "):
                warn_once(line.removeprefix("warning: "))
        if outcome.error:
            kind = UserError if isinstance(outcome.error, UserError) else RunError
            raise kind(f"With {setting}: {outcome.error}\nNo run was started.")
        self.folder.check_data(setting.runs[0], outcome.value)
        self.data[self.folder.data_record(setting.runs[0])] = outcome.value

    # Running

    def run_all(self, known_settings: Callable[[], list[Setting]], do_run: Callable[[Run], None]) -> list[Setting]:
        """`known_settings` may give more as results come in. `do_run` writes the result, unless it fails."""
        while True:
            self._stop_if_signalled()
            settings = known_settings()
            left = [(setting, run) for setting in settings for run in setting.runs if not self.folder.result(run)]
            if not left and not self._started and known_settings() == settings:  # a result may have come in between
                return settings
            for setting, run in left:
                if self.processes.free and run.id not in self._started and self._claim(run):
                    log.info("Starting %s: %s", run.id, setting)
                    self._started[run.id] = setting, run
                    self.processes.start(run.id, functools.partial(do_run, run), self.folder.log_file(run))
            if left and not self._started:
                warn_once("Other workers have the runs that are left. This one waits, and takes over if one dies.")

            outcomes = self.processes.ended(POLL)
            for run_id, outcome in outcomes.items():
                self._record(*self._started.pop(run_id), outcome)
                self.claims.release(run_id)
            for run_id in self.claims.renew():
                self._killed_once.discard(run_id)
                self.processes.kill(run_id)

    def _claim(self, run: Run) -> bool:
        if not self.claims.take(run.id):
            return False
        # Another worker may have finished it just now, or be suspended with its folder locked.
        if self.folder.result(run) or _is_in_use(self.folder.run_folder(run)):
            self.claims.release(run.id)
            return False
        self.folder.forget_if_removed(run)
        return True

    def _record(self, setting: Setting, run: Run, outcome: Outcome) -> None:
        if result := self.folder.result(run):
            score = result.scores.get(self.goal.name)
            shown = "undefined" if score is None else number_text(score)
            log.info("%s %s: %s %s", result.status.capitalize(), run.id, self.goal.name, shown)
            return
        if outcome.was_killed and (self.stop.number or run.id not in self._killed_once):
            self._killed_once.add(run.id)  # so it goes on from its last checkpoint
            return
        failure = Result("failed", error=str(outcome.error), attempt=uuid.uuid4().hex)
        if isinstance(outcome.error, Diverged):
            failure.status = "diverged"
        self.folder.write_failure(run, failure)
        log.warning("%s (%s) failed: %s See %s", run.id, setting, outcome.error, self.folder.log_file(run))


def _is_in_use(path: Path) -> bool:
    if not (path / ".lock").exists():
        return False
    folder = RunFolder(path)
    try:
        folder.lock()
    except UserError:
        return True
    folder.close()
    return False
