"""A user's function as the value of a setting: named by a text, or given as an object."""

import functools
import hashlib
import importlib.util
import inspect
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import cloudpickle

from xlatune.errors import UserError, did_you_mean, first_line
from xlatune.utils.paths import cache_folder

FUNCTIONS = ("reward_funcs", "metric_funcs", "tools", "environment_factory")  # the settings that take them
_PICKLED = ".xlatune-function"  # the suffix of a file in which a notebook hands one to its child process
_OF_TRL = "trl.rewards"


class Function(str):
    """Its text is FILE.py:name, a dotted path, the name of one of trl's rewards, a model's name, or <name>.

    The last stands for an object. So settings stay JSON, and the object travels with them to other processes.
    """

    _object: Any = None
    _pickled: bytes | None = None  # loaded late, since it may import torch before a backend has started
    _digest: str | None = None
    _why_not: str | None = None

    @classmethod
    def of(cls, value: Any) -> "Function":
        if isinstance(value, Function):
            return value
        if callable(value):
            name, is_trls = _name_of(value), inspect.isfunction(value) and value.__module__.startswith(_OF_TRL)
            function = cls(name if is_trls else f"<{name}>")
            function._object = value
            return function
        if (text := os.fspath(value)).endswith(_PICKLED):
            return pickle.loads(Path(text).read_bytes())
        return cls(text)

    @classmethod
    def recorded(cls, text: str, folder: str, setting: str) -> "Function":
        """One that a stored run names, which began in `folder`. Whether code runs is not for a file to say."""
        function = cls(_absolute(text, folder))
        if not (text.isidentifier() or function.is_model or _consent_to(function).exists()):
            if text.startswith("<"):
                why = "was given in Python, so the run's folder does not hold it. Give it again as "
                why += f"--{setting} FILE.py:{function.name}, or in a notebook as the keyword {setting}."
            else:
                why = f"is code that no run on this machine has used. To let it run, add: --{setting} {text}"
            function = cls(f"<{function.name}>")
            function._why_not = f"The run's {function.name} {why}"
        return function

    @property
    def name(self) -> str:
        if self.startswith("<"):
            return self[1:-1]
        last = self.rstrip("/").rpartition("/")[2]
        return last if self.is_model else last.replace(":", ".").rpartition(".")[2]

    @property
    def why_not(self) -> str | None:
        """Why one that a stored run names may not be loaded."""
        return self._why_not

    @property
    def is_model(self) -> bool:
        """Whether it names a folder or a hub id."""
        return ("/" in self or os.path.isfile(f"{self}/config.json")) and ":" not in self and self[0] != "<"

    @property
    def digest(self) -> str | None:
        """Of its source, if that is at hand."""
        if self._digest is None and not self._pickled and not (self.isidentifier() or self.is_model):
            function = getattr(self.load(), "func", self.load())
            with suppress(OSError, TypeError):
                source = inspect.getsource(function if hasattr(function, "__qualname__") else type(function))
                self._digest = hashlib.sha256(source.encode()).hexdigest()[:32]
        return self._digest

    def load(self) -> Any:
        if self._why_not:
            raise UserError(self._why_not)
        if self._object is None:
            try:
                self._object = cloudpickle.loads(self._pickled) if self._pickled else self._found()
            except UserError:
                raise
            except (Exception, SystemExit) as error:  # of the user's module
                raise UserError(f"Cannot load {self}: {type(error).__name__}: {first_line(error)}") from None
        return self._object

    def _found(self) -> Any:
        if self.isidentifier():
            rewards = resolve_name(_OF_TRL)
            known = [name for name in rewards.__all__ if callable(getattr(rewards, name))]
            if self not in known:
                raise UserError(
                    f"{self} is none of trl's rewards.{did_you_mean(self, known)} Give your own as FILE.py:{self}."
                )
            return getattr(rewards, self)
        file, _, name = self.rpartition(":")
        if self.endswith(".py"):
            raise UserError(f"Name the function in {self} too, as in {self}:reward.")
        if file.endswith(".py"):
            path = Path(file).expanduser().resolve()
            module = _module_in(path, path.read_bytes())
            if not hasattr(module, name):
                raise UserError(f"{file} defines no {name}.{did_you_mean(name, vars(module))}")
            found = getattr(module, name)
        else:
            sys.path += [os.getcwd()] * (os.getcwd() not in sys.path)
            found = resolve_name(self)
        if not callable(found):
            raise UserError(f"{self} is no function.")
        with suppress(OSError):
            (consent := _consent_to(_absolute(self, os.getcwd()))).parent.mkdir(parents=True, exist_ok=True)
            consent.touch()
        return found

    def for_a_child(self, folder: Path) -> str:
        """A text that stands for it in another process, as long as `folder` is there."""
        if not self.startswith("<"):
            return str(self)
        (path := folder / f"{len(list(folder.iterdir()))}{_PICKLED}").write_bytes(pickle.dumps(self))
        return str(path)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._object is None or not self.startswith("<"):
            return (
                Function,
                (str(self),),
                {"_pickled": self._pickled, "_digest": self._digest, "_why_not": self._why_not},
            )
        try:
            return Function, (str(self),), {"_pickled": cloudpickle.dumps(self._object), "_digest": self.digest}
        except Exception as error:  # of whatever it refers to
            raise UserError(
                f"{self.name} cannot be sent to the process that trains ({first_line(error)}). Create what it uses "
                f"inside it, or put it into a file and give FILE.py:{self.name}."
            ) from None

    def __deepcopy__(self, memo: Any) -> "Function":
        return self


def for_each(change: Callable[[Any], Any], value: Any) -> Any:
    """A setting of functions, with each changed."""
    if isinstance(value, dict):
        return {key: change(one) for key, one in value.items()}
    return list(map(change, value)) if isinstance(value, list | tuple) else value and change(value)


def _absolute(text: str, folder: str) -> str:
    is_a_file = text.rpartition(":")[0].endswith(".py")
    return os.path.normpath(os.path.join(folder, os.path.expanduser(text))) if is_a_file else text


def _consent_to(text: str) -> Path:
    """It is there once this user has named that function to a run."""
    return cache_folder("functions") / hashlib.sha256(text.encode()).hexdigest()


def _name_of(function: Any) -> str:
    if isinstance(function, functools.partial):
        return _name_of(function.func)
    of_model = os.path.basename(getattr(function, "name_or_path", "").rstrip("/"))
    return of_model or getattr(function, "__name__", type(function).__name__).strip("<>")


@functools.cache
def _module_in(path: Path, content: bytes) -> Any:
    """The functions of one file share its globals, and it can import the files beside it."""
    name = f"xlatune_functions_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    sys.path += [str(path.parent)] * (str(path.parent) not in sys.path)
    exec(compile(content, path, "exec"), vars(module))  # a cached .pyc would hide an edit within the same second
    return module
