"""A sweep on a started backend: its trials in turn, each an ordinary run in a folder of its own."""

from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from xlatune.backends.contract import Backend
from xlatune.checkpoint import migrations
from xlatune.checkpoint.identity import changed_settings, settings_of
from xlatune.checkpoint.inputs import check_models
from xlatune.checkpoint.record import read_run
from xlatune.checkpoint.sweeps import ranked
from xlatune.config import RunConfig
from xlatune.config.grid import trials_of
from xlatune.config.registry import OBJECTIVES
from xlatune.errors import Diverged, RunError, first_line
from xlatune.metrics.verdicts import FLATTERED, trials_table
from xlatune.result import DROPPED, TrainResult
from xlatune.sweep import record as sweep_record
from xlatune.sweep.ranking import Leader, criterion_for
from xlatune.training.inputs import RunInputs
from xlatune.training.schedule import Schedule
from xlatune.training.shared_load import SharedLoad, in_turn
from xlatune.utils import storage
from xlatune.utils.console import printable, say, table_lines, warn

_STATES = {None: "finished", DROPPED: "dropped", "no gradient": "no gradient"}  # that end a trial, and not the sweep


def run_sweep(backend: Backend, config: RunConfig, started: float, inputs: RunInputs) -> TrainResult:
    return _Sweep(backend, config, started, inputs).run()


class _Sweep:
    def __init__(self, backend: Backend, config: RunConfig, started: float, inputs: RunInputs) -> None:
        self._backend, self._config, self._started, self._group = backend, config, started, backend.process_group
        self._output, self._trials, self._shared = storage.locate(config.output_dir), trials_of(config), SharedLoad()
        for trial in self._trials:
            check_models(trial.config, self._output)
        self._inputs = replace(inputs, shared=self._shared, before_training=lambda _: self._begin_trial())
        self._criterion = criterion_for(config, {*self._trials[0].values})
        self._record = self._group.first(lambda: sweep_record.begun(self._output, self._trials, self._criterion))
        self._is_begun, self._record["finished"] = not self._record["finished"], False
        self._results: dict[str, TrainResult] = {}
        self._totals: dict[str, int] = {}
        self._has_written = False  # not before a trial is sure to start, as the folder may be another sweep's

    def run(self) -> TrainResult:
        entries, last = self._record["trials"], TrainResult(self._config.output_dir, 0, None, [])
        for number, (trial, entry) in enumerate(zip(self._trials, entries, strict=True), 1):
            if stop := self._shared.stop(self._group):
                say(f"Stopping for {stop}, before trial {number}. Run the same command again to go on.")
                return replace(last, stopped_for=stop)
            values = ", ".join(f"{name} {value}" for name, value in trial.values.items())
            say(f"Trial {number} of {len(entries)}: {values}.")
            self._entry, folder = entry, f"{self._config.output_dir.rstrip('/')}/{entry['name']}"
            name = f"{self._config.run_name or self._output.name}-{entry['name']}"
            own = self._backend.settings_for(replace(trial.config, output_dir=folder, run_name=name))
            if self._has_failed_before(own):
                say(f"Its state stays: {entry['state']}.")
            elif result := self._run_trial(own):
                last = replace(result, output_dir=self._config.output_dir)
                if result.stopped_for not in _STATES:
                    return last
        return self._finish()

    def _replaces(self, entry: dict[str, Any]) -> bool:
        """As a run that has stopped, a sweep goes on whatever overwrite_output_dir says."""
        return self._config.overwrite_output_dir and (not self._is_begun or entry["state"] == "waiting")

    def _has_failed_before(self, config: RunConfig) -> bool:
        """It would only do so again."""
        ended = ("diverged", "no gradient", *["dropped"] * self._config.sweep_prune)
        if self._entry["state"] not in ended or self._replaces(self._entry):
            return False
        then = self._group.first(lambda: read_run(storage.locate(config.output_dir)))
        now = settings_of(config)
        return bool(then and not then["finished"] and not changed_settings(now, migrations.settings_in(then), ()))

    def _run_trial(self, config: RunConfig) -> TrainResult | None:
        entry, run, best = self._entry, resolve_name(OBJECTIVES[config.objective].run), self._best_so_far()
        inputs = self._inputs
        if best and self._config.sweep_prune:
            leader = Leader(self._criterion, self._results[best].log_history, self._totals[best])
            inputs = replace(inputs, is_behind=leader.is_far_ahead_of)
        self._shared.setups.clear()
        try:
            result = in_turn(
                lambda own: run(self._backend, own, self._started, inputs), config, not self._replaces(entry)
            )
        except Diverged as error:
            warn(f"{entry['name']} has diverged, and the sweep goes on. {first_line(error)}")
            self._update(state="diverged")
            return None
        if result.stopped_for == DROPPED:
            say(f"{entry['name']} is dropped, as it is clearly behind {best}. Without sweep_prune it would go on.")
        if result.finished:
            setup = self._shared.setups[-1]
            self._results[entry["name"]] = result
            self._totals[entry["name"]] = Schedule(setup.config, setup.batch_source.steps_per_epoch).total
        self._update(state=_STATES.get(result.stopped_for, "stopped"), **self._standing(result))
        return result

    def _best_so_far(self) -> str | None:
        return next((one["name"] for one in ranked(self._record) if one["name"] in self._results), None)

    def _standing(self, result: TrainResult) -> dict[str, Any]:
        """The figure of the step that is its result."""
        facts = self._group.first(lambda: read_run(storage.locate(result.output_dir))) or {}
        step, curve = facts.get("exported_step", result.step), self._criterion.curve(result.log_history)
        if not facts and result.finished:  # of folds, whose one line has the figures out of fold
            criterion = self._criterion
            if criterion.name == "loss":
                criterion = criterion._replace(name="log_loss" if "eval_log_loss" in result.log_history[-1] else "rmse")
            self._record["metric"] = criterion.name
            return {"step": step, "figure": criterion.figure_in(result.log_history[-1])}
        if result.finished and not curve:
            if self._record["metric"] != (name := f"training {self._criterion.name}"):
                warn(f"Nothing is held out, so the trials are ranked by their last {name}. Set eval_fraction.")
            self._record["metric"], lines = name, [line for line in result.log_history if "learning_rate" in line]
            return {"step": step, "figure": self._criterion.figure_in(lines[-1])}
        return {"step": step, "figure": curve.get(step)}

    def _begin_trial(self) -> None:
        self._group.first(lambda: sweep_record.remove_comparison(self._output))
        if self._config.overwrite_output_dir and not self._is_begun:  # also if it is cut off before the later ones
            for entry in self._record["trials"][self._record["trials"].index(self._entry) :]:
                entry |= {"state": "waiting", "figure": None, "step": 0}
        self._has_written = True
        self._update(state="running")

    def _update(self, **changes: Any) -> None:
        self._entry |= {"figure": None, "step": 0} | changes
        if self._has_written:
            self._group.first(lambda: sweep_record.write(self._output, self._record))

    def _finish(self) -> TrainResult:
        winner = self._best_so_far()
        self._record |= {"finished": True, "winner": winner}
        self._group.first(lambda: sweep_record.write(self._output, self._record))
        header, rows = trials_table(self._record)
        say(printable("\n".join(["The sweep is done.", *table_lines(rows, "l" * len(header), header)])))
        if not winner:
            raise RunError(f"No trial in {self._output} has finished with a figure, so there is no winner.")
        result = self._results[winner]
        say(f"The winner is {result.output_dir}. {FLATTERED}")
        return replace(result, output_dir=self._config.output_dir, winner=result.output_dir)
