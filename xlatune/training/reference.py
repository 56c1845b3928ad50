"""The reference's log-probabilities: computed before the first step, with no second model, and kept with the run."""

import io
import json
import math
import time
import zipfile
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from peft import PeftConfig
from upath import UPath

from xlatune.backends.contract import Backend, Job
from xlatune.checkpoint.ownership import write_own
from xlatune.config import SFTConfig
from xlatune.data.examples import Examples
from xlatune.distributed.signals import Stopper
from xlatune.errors import RunError, UserError, first_line
from xlatune.model.blueprint import Blueprint
from xlatune.model.hub import ModelFiles
from xlatune.model.vocabulary import NewTokens
from xlatune.objectives.preference import Preference, key_of
from xlatune.optim import NoState
from xlatune.training import scoring
from xlatune.training.setup import Setup
from xlatune.utils import storage
from xlatune.utils.console import can_redraw, heartbeat, progress, say, warn
from xlatune.utils.filenames import ADAPTER_CONFIG, REFERENCE

SAVE_SECONDS = 60
_MICRO_BATCHES = 8  # between two looks at the clock and at signals


def read_stored(folders: Sequence[UPath], about: str | None) -> dict[int, float]:
    """From the first of them that holds values of this reference. With no `about`, of any."""
    for path in (folder / REFERENCE for folder in folders):
        try:
            with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as stored:
                if about in (None, str(stored["about"])):
                    return dict(zip(stored["keys"].tolist(), stored["log_probs"].tolist(), strict=True))
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            warn(f"{path} is damaged ({first_line(error)}), so the reference is computed again.")
    return {}


class Loading(NamedTuple):
    job: Job
    load: Callable[[], None]  # that job
    wanted: Sequence[Examples]  # that will be trained or evaluated on
    folders: Sequence[UPath]  # where an earlier sitting may have left its values
    dtype: str | None  # that the run began in


def load_with_reference(
    backend: Backend, setup: Setup, loading: Loading, output: UPath | None = None, stopper: Stopper | None = None
) -> str | None:
    """Load the job, and give its objective a reference if it has one. Returns why it stopped early, if it did."""
    if not (isinstance(setup.objective, Preference) and setup.objective.config.needs_reference):
        loading.load()
        return None
    reference = Reference(backend, setup.objective, setup.blueprint, setup.inputs.reference_files)
    reference.recall(loading.folders, output, loading.dtype or str(backend.dtype).removeprefix("torch."))
    return reference.load(loading.job, loading.load, loading.wanted, stopper)


class Reference:
    """Every process must call it alike."""

    def __init__(self, backend: Backend, objective: Preference, blueprint: Blueprint, files: ModelFiles | None) -> None:
        """`files` are those of a reference that was passed loaded."""
        self._backend, self._objective, self._blueprint, self._files = backend, objective, blueprint, files
        self._config, self._known = objective.config, objective.references
        self._output: UPath | None = None
        self._about = ""

    def recall(self, folders: Sequence[UPath], output: UPath | None, dtype: str) -> None:
        """`dtype` is the one that the run began in, since a resumed run keeps the values that it began with."""
        blueprint, config, adapter = self._blueprint, self._config, self._blueprint.initial_adapter
        own = [blueprint.fingerprint(), adapter and adapter.fingerprint()]
        rounding = [config.load_in_4bit, config.bnb_4bit_quant_type, config.use_bnb_nested_quant, dtype]
        drawn = [*blueprint.new_tokens.ids, config.seed] if blueprint.new_tokens.ids else []
        self._about = json.dumps([config.ref_model_name_or_path, own, rounding, drawn])
        self._known |= read_stored(folders, self._about)
        self._output = output
        if len(set(self._backend.process_group.gather(len(self._known)))) > 1:  # a shared folder may lag
            self._known.clear()

    def load(
        self, job: Job, load: Callable[[], None], wanted: Sequence[Examples], stopper: Stopper | None
    ) -> str | None:
        """Call `load`, which loads `job`, and compute what `wanted` lack. Returns why it stopped early, if it did."""
        backend, needed = self._backend, [own for one in wanted for own in self._objective.referred_to(one)]
        keys = [np.fromiter(map(key_of, examples), np.uint64, len(examples)) for examples in needed]
        if all(key in self._known for own in keys for key in own.tolist()):
            load()
            self._save(only_if_absent=True)
            return None
        is_named = bool(self._config.ref_model_name_or_path)
        if is_named:
            self._load_named(job)
        else:
            load()
            if job.saved:
                backend.put_weights(replace(job, saved=None))
        with stopper.listening() if stopper else nullcontext():
            stop = self._compute(needed, keys, stopper)
        if not stop and is_named:
            backend.unload()
            backend.choose_attention(job)
            load()
        elif not stop and job.saved:
            backend.put_weights(job)
        return stop

    def _load_named(self, job: Job) -> None:
        """Under a new adapter, which changes nothing, so that its weights are held as frozen ones are."""
        backend, config, name = self._backend, self._config, str(self._config.ref_model_name_or_path)
        kept = (
            "trust_remote_code",
            "seed",
            "max_length",
            "load_in_4bit",
            "bnb_4bit_quant_type",
            "use_bnb_nested_quant",
        )
        settings: dict[str, Any] = {key: getattr(backend.config, key) for key in kept} | {
            "model_name_or_path": name,
            "lora_r": 1,
        }
        if not self._files and ModelFiles(SFTConfig(output_dir="unused", model_name_or_path=name)).has(ADAPTER_CONFIG):
            base = PeftConfig.from_pretrained(name).base_model_name_or_path or config.model_name_or_path
            settings |= {"model_name_or_path": base, "adapter_name_or_path": name, "lora_r": SFTConfig.lora_r}
        own = SFTConfig(output_dir="unused", use_peft=True, **settings)
        files = self._files or ModelFiles(own)
        has_them = bool(own.adapter_name_or_path) or bool(self._drawn(files))
        tokens = None if has_them else NewTokens(self._blueprint.new_tokens.ids)
        if (
            not self._files
            and not files.tokenizer().get_vocab().items()
            <= self._blueprint.files.tokenizer().get_vocab().items() | self._drawn(files)
        ):
            raise UserError(f"The reference {name} has another tokenizer than the model, so their tokens differ.")
        blueprint = Blueprint(own, files, backend.dtype, tokens, None, backend.four_bit_layer)
        if blueprint.why_unpacked and not self._blueprint.why_unpacked:
            raise UserError(f"The reference {name} cannot be packed, as {blueprint.why_unpacked}, and the model is.")
        optimizer, backend.optimizer = backend.optimizer, NoState(0.0)
        scored = Job(blueprint, job.objective, job.train_shape, job.eval_shape)
        blueprint.load_buffers()
        backend.choose_attention(scored)
        backend.load(scored)
        backend.optimizer = optimizer

    def _drawn(self, files: ModelFiles) -> set[tuple[str, int]]:
        """A reference that was tuned with this template has its new tokens already."""
        return {
            entry for entry in files.tokenizer().get_added_vocab().items() if entry[1] in self._blueprint.new_tokens.ids
        }

    def _compute(self, needed: list[Examples], keys: list[np.ndarray], stopper: Stopper | None) -> str | None:
        """The batches do not depend on what is known, so a run that is cut off here ends with the same bits."""
        backend, group, saved_at, seconds = self._backend, self._backend.process_group, time.monotonic(), 0.0
        length, is_packed = scoring.layout_for(backend.config, self._blueprint.why_unpacked)
        jobs, count = [], 0
        for examples, own in zip(needed, keys, strict=True):
            firsts = np.sort(np.unique(own, return_index=True)[1])
            data = scoring.packed(examples.where(firsts), length, is_packed)
            lacks = np.array([key not in self._known for key in own[firsts].tolist()])
            steps = [step for step in scoring.micro_batches(backend, data) if lacks[data.members_of(step)].any()]
            chunks = range(0, len(steps), _MICRO_BATCHES)
            jobs += [(data, own[firsts], steps[first : first + _MICRO_BATCHES]) for first in chunks]
            count += int(lacks.sum())
        say(f"Computing the reference's log-probabilities of {count:,} answers, once.")
        shape, stop = scoring.shape_for(backend, [data for data, _, _ in jobs]), None
        for done, (data, own, steps) in enumerate(bar := progress("Reference", None, iterable=jobs), 1):
            started = time.monotonic()
            for member, value in scoring.log_probs_in(backend, data, steps, shape).items():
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
        output, known = self._output, self._known

        def write() -> None:
            if output is None or not known or (only_if_absent and read_stored([output], self._about)):
                return
            arrays = {"keys": np.fromiter(known, np.uint64), "log_probs": np.fromiter(known.values(), np.float64)}
            np.savez(content := io.BytesIO(), about=np.array(self._about), **arrays)  # type: ignore[arg-type]
            with storage.reading_from(output):
                write_own(output, {REFERENCE: content.getvalue()})

        self._backend.process_group.first(write)
