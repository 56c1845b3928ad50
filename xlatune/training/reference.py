"""The reference's log-probabilities: computed before the first step, with no second model, and kept with the run."""

import io
import json
import math
import time
import zipfile
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from upath import UPath

from xlatune.checkpoint.ownership import Manifest, write_own
from xlatune.data.examples import Examples
from xlatune.distributed.signals import Stopper
from xlatune.errors import RunError, UserError, first_line
from xlatune.model.loading.files import ModelFiles
from xlatune.training import models
from xlatune.training.engine import Engine
from xlatune.training.setup import Setup
from xlatune.utils import storage
from xlatune.utils.console import can_redraw, heartbeat, progress, say, warn
from xlatune.utils.filenames import REFERENCE

SAVE_SECONDS = 60
_MICRO_BATCHES = 8  # between two looks at the clock and at signals


class Stored(NamedTuple):
    """What reference.npz holds."""

    log_probs: dict[int, float]
    about: str = ""  # the run's model, and the settings that the values follow from
    model: str = ""  # the reference's own fingerprint

    def belongs_to(self, about: str, reference: str | None) -> bool:
        """A named reference may move, so where the run knows its fingerprint, that stands in for its name."""
        if reference is None:
            return self.about == about
        return json.loads(self.about)[1:] == json.loads(about)[1:] and self.model.startswith(f"{reference} ")


def read_stored(folders: Sequence[UPath], about: str | None, reference: str | None = None) -> Stored:
    """From the first of them that holds values for such a run. With no `about`, for any."""
    for path in (folder / REFERENCE for folder in folders):
        try:
            with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as file:
                log_probs = dict(zip(file["keys"].tolist(), file["log_probs"].tolist(), strict=True))
                stored = Stored(log_probs, str(file["about"]), str(file["model"]))
            if about is None or stored.belongs_to(about, reference):
                return stored
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            warn(f"{path} is damaged ({first_line(error)}), so the reference is computed again.")
    return Stored({})


class Wanted(NamedTuple):
    examples: Sequence[Examples]  # that will be trained or evaluated on
    folders: Sequence[UPath]  # where an earlier attempt may have left its values
    has_begun: bool  # a step has been taken, so those values hold, whatever has become of the reference


def load_with_reference(
    engine: Engine, setup: Setup, wanted: Wanted, output: UPath | None = None, stopper: Stopper | None = None
) -> str | None:
    """Load the engine, and give its objective a reference if it needs one. Returns why it stopped early, if it did."""
    if engine.objective.needs_reference:
        began = (setup.earlier if wanted.has_begun else None) or (setup.identity.facts() if output else {})
        known = began["fingerprints"].get("reference") if output else None
        if stop := Reference(engine, setup.inputs.reference_files, output, known).compute(wanted, stopper):
            return stop
    engine.load()
    if output and not engine.objective.needs_reference:
        engine.backend.process_group.first(lambda: _remove_stored(output))
    return None


def _remove_stored(output: UPath) -> None:
    """Those of a run that is being overwritten."""
    with storage.writing_to(output):
        if (manifest := Manifest(output)).is_ours(REFERENCE):
            storage.remove(output / REFERENCE)
            manifest.record({}, gone=[REFERENCE])


class Reference:
    """Every process must call it alike."""

    def __init__(
        self, engine: Engine, files: ModelFiles | None, output: UPath | None = None, fingerprint: str | None = None
    ) -> None:
        """`files` are those of a reference that was passed loaded. With no `output`, the run's folder is only read.

        `fingerprint` is that of a named one, as the run began with it.
        """
        self._engine, self._files, self._output, self._fingerprint = engine, files, output, fingerprint
        self._backend, self._config, self._meta_model = engine.backend, engine.config, engine.meta_model
        self._known, self._stored = engine.objective.references, Stored({})

    def _about(self) -> str:
        meta_model, config = self._meta_model, self._config
        rounding = [config.load_in_4bit, config.bnb_4bit_quant_type, config.use_bnb_nested_quant]
        drawn = [*meta_model.new_tokens.ids, config.seed] if meta_model.new_tokens.ids else []
        return json.dumps([config.ref_model_name_or_path, models.fingerprint(meta_model), rounding, drawn])

    def compute(self, wanted: Wanted, stopper: Stopper | None = None) -> str | None:
        """What the wanted examples lack. Returns why it stopped early, if it did."""
        backend, engine, name, about = self._backend, self._engine, self._config.ref_model_name_or_path, self._about()
        stored = read_stored(wanted.folders, about if self._output else None, self._fingerprint)
        if len(set(backend.process_group.gather(len(stored.log_probs)))) > 1:  # a shared folder may lag
            stored = Stored({})
        needed = [own for one in wanted.examples for own in engine.objective.referred_to(one)]
        keys = [np.fromiter((one.key for one in examples), np.uint64, len(examples)) for examples in needed]

        def is_complete() -> bool:
            return all(key in stored.log_probs for own in keys for key in own.tolist())

        reference = self._meta_model
        if not (wanted.has_begun and is_complete()):
            if name:
                layer = backend.four_bit_layer
                reference = models.named(name, self._files, reference, self._config, layer)
            model = f"{models.fingerprint(reference)} {backend.dtype}"
            if wanted.has_begun and stored.model and stored.model.split()[0] != model.split()[0]:
                raise UserError(
                    f"The reference, {name or 'the model that the run started from'}, has changed since the run "
                    "began, and some answers have no stored values. Restore it, or keep to the run's own data."
                )
            if not stored.model or (stored.model != model and not wanted.has_begun):
                stored = Stored({}, about, model)
        self._known |= stored.log_probs
        self._stored = stored
        if is_complete():
            self._save(only_if_absent=True)
            return None
        scoring = engine
        if name:
            engine.has_kernels = False
            scoring = Engine.for_inference(
                backend, replace(engine.job, meta_model=reference, saved=None, whole_base=False)
            )
        scoring.load()
        if scoring.job.saved:
            scoring.use_weights(None)
        with stopper.listening() if stopper else nullcontext():
            stop = self._compute(needed, keys, stopper)
        if not stop and name:
            scoring.unload()
        elif not stop and scoring.job.saved:
            scoring.use_weights(scoring.job.saved)
        return stop

    def _compute(self, needed: list[Examples], keys: list[np.ndarray], stopper: Stopper | None) -> str | None:
        """The batches do not depend on what is known, so a run that is cut off here ends with the same bits."""
        backend, group, saved_at, seconds = self._backend, self._backend.process_group, time.monotonic(), 0.0
        scorer, jobs, count = self._engine.scorer, [], 0
        for examples, own in zip(needed, keys, strict=True):
            firsts = np.sort(np.unique(own, return_index=True)[1])
            groups = firsts // self._config.group_size if backend.padding == "none" else None  # each shares a prompt
            data = scorer.packed(examples.where(firsts), groups)
            lacks = np.array([key not in self._known for key in own[firsts].tolist()])
            steps = [step for step in scorer.micro_batches(data) if lacks[data.members_of(step)].any()]
            chunks = range(0, len(steps), _MICRO_BATCHES)
            jobs += [(data, own[firsts], steps[first : first + _MICRO_BATCHES]) for first in chunks]
            count += int(lacks.sum())
        say(f"Computing the reference's log-probabilities of {count:,} answers, once.")
        shape, stop = scorer.shape_for([data for data, _, _ in jobs]), None
        for done, (data, own, steps) in enumerate(bar := progress("Reference", None, iterable=jobs), 1):
            started = time.monotonic()
            for member, value in scorer.log_probs_in(data, steps, shape).items():
                if not math.isfinite(value):
                    raise RunError("The reference's log-probabilities are not finite. Use a wider dtype.")
                self._known.setdefault(int(own[member]), value)
            if can_redraw():  # the bar takes over
                heartbeat.stop()
            seconds = time.monotonic() - started if done > 1 else 0.0  # the first one's time is its compilation's
            views = group.gather((stopper and stopper.reason(2 * seconds), time.monotonic() - saved_at > SAVE_SECONDS))
            if stop := next((reason for reason, _ in views if reason), None):
                say(f"Stopping for {stop}: saving the reference's log-probabilities so far.")
                break
            if any(is_due for _, is_due in views):
                self._save()
                saved_at = time.monotonic()
                if not can_redraw():
                    say(f"The reference is {done / len(jobs):.0%} done.")
        bar.close()
        self._save()
        return stop

    def _save(self, only_if_absent: bool = False) -> None:
        output, known, stored = self._output, self._known, self._stored

        def write() -> None:
            if not output or not known or only_if_absent and read_stored([output], stored.about).model == stored.model:
                return
            arrays = {"keys": np.fromiter(known, np.uint64), "log_probs": np.fromiter(known.values(), np.float64)}
            np.savez(content := io.BytesIO(), about=stored.about, model=stored.model, **arrays)  # type: ignore[arg-type]
            with storage.reading_from(output):
                write_own(output, {REFERENCE: content.getvalue()})

        self._backend.process_group.first(write)
