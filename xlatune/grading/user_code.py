"""Call the user's rewards, tools and environments: within a time limit, and with errors that name their line."""

import asyncio
import contextlib
import inspect
import random
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from xlatune.distributed.process_group import ProcessGroup
from xlatune.errors import Halt, UserError, first_line

T = TypeVar("T")
_PLUMBING = __file__, contextlib.__file__
_SIGNAL = signal.SIGVTALRM  # math-verify, and many a reward, use SIGALRM themselves


class TimedOut(BaseException):
    """No `except Exception` of the user's catches it."""


class Outcome(NamedTuple):
    value: Any
    error: BaseException | None
    seconds: float

    def failure(self, limit: float) -> str:
        """To follow the function's name."""
        assert self.error
        frames = [one for one in traceback.extract_tb(self.error.__traceback__) if one.filename not in _PLUMBING]
        own = [one for one in frames if one.filename == frames[0].filename]
        line = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
        if isinstance(self.error, TimedOut):
            return f"did not return within reward_timeout, {limit:g} s{line}"
        return f"raised {type(self.error).__name__}: {first_line(self.error)}{line}"


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def outcomes_of(calls: Sequence[Callable[[], Any]], limit: float) -> list[Outcome]:
    """Each is a `partial`. Async ones run together, while the others run in turn. It stops at one that hangs."""
    deadline = time.monotonic() + limit
    pending = {number: _begun(_awaited(call)) for number, call in enumerate(calls) if is_async(call.func)}  # type: ignore[attr-defined]
    found: dict[int, Outcome] = {}
    for number, call in enumerate(calls):
        if number not in pending and not any(isinstance(one.error, TimedOut) for one in found.values()):
            found[number] = _outcome(call, limit)
    wait(pending.values(), max(0.0, deadline - time.monotonic()))
    for number, future in pending.items():
        found[number] = Outcome(None, TimedOut(), limit) if future.cancel() else future.result()
    return [found.get(number, Outcome(None, None, 0.0)) for number in range(len(calls))]


def _outcome(call: Callable[[], Any], limit: float) -> Outcome:
    started = time.monotonic()
    try:
        if threading.current_thread() is threading.main_thread():
            with _time_limit(limit):
                value = call()
        else:  # only the main thread can be interrupted
            value = _result(_begun(asyncio.to_thread(call)), limit)
        if inspect.iscoroutine(value):
            value = _result(_begun(value), limit)
    except (Exception, SystemExit, TimedOut) as error:
        return Outcome(None, error, time.monotonic() - started)
    return Outcome(value, None, time.monotonic() - started)


async def _awaited(call: Callable[[], Any]) -> Outcome:
    started = time.monotonic()
    try:
        return Outcome(await call(), None, time.monotonic() - started)
    except (Exception, SystemExit) as error:
        return Outcome(None, error, time.monotonic() - started)


def _result(future: Future[T], limit: float) -> T:
    if wait([future], limit).not_done:
        future.cancel()
        raise TimedOut
    return future.result()


def _begun(coroutine: Any) -> Future[Any]:
    return asyncio.run_coroutine_threadsafe(coroutine, _loop())


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for the process, since a client that a reward keeps is tied to it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="xlatune-async", daemon=True).start()
    return loop


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """A thread's signal ends a wait. A regular expression lets no thread run, so the CPU's timer sends one too."""
    deadline, main, is_over = time.monotonic() + seconds, threading.get_ident(), threading.Event()
    raised: list[TimedOut] = []

    def interrupt(*_: Any) -> None:
        if time.monotonic() >= deadline and not is_over.is_set():
            raised.append(TimedOut())
            raise raised[-1]

    def watch() -> None:
        while not is_over.wait(max(0.2, deadline - time.monotonic())):
            signal.pthread_kill(main, _SIGNAL)

    before, watcher = signal.signal(_SIGNAL, interrupt), threading.Thread(target=watch, daemon=True)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, 0.2)
    watcher.start()
    try:
        yield
    finally:
        is_over.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        watcher.join()
        signal.signal(_SIGNAL, before)
    if raised:  # a bare `except` has swallowed it, and its answer is no reward
        raise raised[0]


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """So that a function which draws from a global generator draws alike in a resumed run."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([]):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def in_first_process(group: ProcessGroup, work: Callable[[], T]) -> T:
    """The user's code runs there alone, so its results do not depend on how a batch is spread."""
    try:
        return group.first(work)
    except UserError as error:
        raise Halt(str(error)) from None
