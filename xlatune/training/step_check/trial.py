"""Compare the device with the host on the small model."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import torch

from xlatune.backends.contract import Backend, Job
from xlatune.config import RunConfig
from xlatune.errors import RunError, first_line
from xlatune.model.checks.kv_cache import caching_of
from xlatune.model.meta_model import MetaModel
from xlatune.training.fallback import forget_the_trace
from xlatune.training.step_check import on_device
from xlatune.training.step_check.case import case_for
from xlatune.training.step_check.on_host import HostModel
from xlatune.training.step_check.results import Results, gradient_errors
from xlatune.training.step_check.small_model import small_files, small_meta_model
from xlatune.utils.console import silence

T = TypeVar("T")


class Errors(NamedTuple):
    loss: float
    gradient: float  # of the worst weight, over that gradient's norm
    token: float  # see `HostModel.shortfall`


# Benchmarks has what rounding alone gives. A TPU's fp32 matmul is several in bf16, and a little less exact.
ALLOWED = {
    torch.float32: Errors(2e-3, 0.02, 0.02),
    torch.float16: Errors(0.01, 0.05, 0.1),
    torch.bfloat16: Errors(0.05, 0.2, 0.3),
    torch.int8: Errors(0.1, 0.4, 0.3),
}

_ROUNDING_ROOM = 6  # a device rounds inside layers too. A right step of Doge comes to 4


class Outcome(NamedTuple):
    errors: Errors
    fault: str | None  # how the device differs, if it does


class CannotCheck(RunError):
    """The check itself does not run, which says nothing of the run's own step."""


class Trial:
    """Every process must call it alike. The first one alone holds the host's model."""

    def __init__(self, backend: Backend, job: Job) -> None:
        self._backend, self._job = backend, job
        with _trying():
            self._files = small_files(job.meta_model, backend.mesh.expert)
            self._case, self._caching = case_for(self._meta_model(), backend.mesh), caching_of(self._files)
        self._wanted = Results(*self._on_host(self._host_results))

    def _meta_model(self) -> MetaModel:
        """A new one each time, as loading changes it."""
        return small_meta_model(self._job.meta_model, self._files, self._job.config, self._backend.four_bit_layer)

    @cached_property
    def _host(self) -> HostModel:
        with torch.no_grad():
            return HostModel(self._meta_model())

    def _host_results(self) -> Results:
        results = self._host.results(self._case)
        if not all(map(math.isfinite, [results.loss, *(values[0] for values in results.gradients.values())])):
            raise ValueError("its loss or gradient is not finite on the host")
        return results

    @cached_property
    def _by_rounding(self) -> float:
        """The worst gradient's error on the host, with the compute type's precision. Some models magnify that."""

        def in_bf16() -> float:
            with self._host.rounding():
                return max(gradient_errors(self._host_results().gradients, self._wanted.gradients).values())

        share = torch.finfo(self._backend.dtype).eps / torch.finfo(torch.bfloat16).eps
        return self._on_host(in_bf16) * share if self._backend.dtype.itemsize == 2 else 0.0

    def _on_host(self, work: Callable[[], T]) -> T:
        try:
            return self._backend.process_group.first(_trying()(work))
        except RunError as error:
            raise CannotCheck(str(error)) from None

    def outcome(self, config: RunConfig) -> Outcome:
        backend, case = self._backend, self._case
        with _trying(), on_device.loaded(backend, config, self._job, self._meta_model(), case) as job:
            found = on_device.results(backend, job, case)
            errors = gradient_errors(found.gradients, self._wanted.gradients)
            worst, loss = max(errors, key=errors.__getitem__), abs(found.loss - self._wanted.loss)
            allowed = ALLOWED[torch.int8 if config.matmul_precision == "int8" else backend.dtype]
            if not loss <= allowed.loss:
                fault = f"its loss is {found.loss:.4f}, and theirs {self._wanted.loss:.4f}"
                return Outcome(Errors(loss, errors[worst], 0.0), fault)
            if errors[worst] > allowed.gradient and errors[worst] > _ROUNDING_ROOM * self._by_rounding:
                return Outcome(
                    Errors(loss, errors[worst], 0.0), f"the gradient of {worst} is off by {errors[worst]:.0%}"
                )
            answers = [] if self._caching.why_not else on_device.answers(backend, case, self._caching)
        token = self._on_host(partial(self._shortfall, answers))
        return Outcome(
            Errors(loss, errors[worst], token), None if token <= allowed.token else "its greedy tokens differ"
        )

    def _shortfall(self, answers: list[list[int]]) -> float:
        return max(map(self._host.shortfall, self._case.prompts, answers), default=0.0)


@contextmanager
def _trying() -> Iterator[Any]:
    """What is said of the small model would be taken for the run's. Its noise must not move the user's generator."""
    try:
        with silence(), warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
            yield
    except Exception as error:  # the model's own code runs, on a config that it was not published with
        forget_the_trace(error)
        raise CannotCheck(first_line(error)) from error
