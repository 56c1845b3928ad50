"""What the settings of every objective share: the groups as one flat object, checked when it is built."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, cast

from xlatune.config import groups, trl_names
from xlatune.config.criterion import OF_ANSWERS, Criterion
from xlatune.config.filters import Filter
from xlatune.config.grid import trials_of
from xlatune.config.groups import NEW_ADAPTER, PUSH, Remat
from xlatune.config.refusals import all_at_once, noted, refuse
from xlatune.config.setting import Condition, checked
from xlatune.config.values import shown
from xlatune.distributed.mesh import parse_mesh
from xlatune.errors import UserError, did_you_mean


class _ReadableAsGiven:
    """A script may read back one of TRL's settings that it gave. In a slot, they are no part of `vars`."""

    __slots__ = ("of_trl",)
    of_trl: dict[str, Any]

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name != "of_trl" and name in getattr(self, "of_trl", ()):
                return self.of_trl[name]
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


@dataclass(kw_only=True)
class RunConfig(  # a dataclass lists the fields of its last base first
    groups.HardwareSettings,
    groups.SweepSettings,
    groups.CheckpointSettings,
    groups.OutputSettings,
    groups.OptimisationSettings,
    groups.DataSettings,
    groups.ImageSettings,
    groups.AdapterSettings,
    groups.ModelSettings,
    groups.OfSomeObjectives,
    _ReadableAsGiven,
):
    """An objective's config adds its own group. This class alone describes a model that is only loaded."""

    objective: ClassVar[str]  # its name in the registry
    default_rates: ClassVar = 2e-5, 2e-4  # of a whole model, and of an adapter
    counts_examples: ClassVar[bool] = False  # in a batch, and not packed sequences
    other_names: ClassVar[frozenset[str]] = frozenset(trl_names.NAMES)
    own_names: ClassVar[frozenset[str]] = frozenset()  # those of them that `translate_own` takes

    @classmethod
    def translate(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        shared, own = cls._apart(given)
        return cls.translate_own(trl_names.translate(shared) | own)

    @classmethod
    def combine(cls, *layers: Mapping[str, Any]) -> dict[str, Any]:
        """Of defaults, what is written, and what overrides that."""
        shared, own = zip(*map(cls._apart, layers), strict=True)
        return cls.translate_own(trl_names.combine(*shared) | {k: v for layer in own for k, v in layer.items()})

    @classmethod
    def translate_own(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        return dict(given)

    @classmethod
    def _apart(cls, given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """One name may mean two things, as loss_type does."""
        names = cls.own_names | ({entry.name for entry in fields(cls)} - {entry.name for entry in fields(RunConfig)})
        return {k: v for k, v in given.items() if k not in names}, {k: v for k, v in given.items() if k in names}

    @all_at_once()
    def __post_init__(self) -> None:
        for entry in fields(self):
            given, value = getattr(self, entry.name), entry.default  # the later checks go on with that
            with noted():
                value = checked(entry, given)
            setattr(self, entry.name, value)
        self._check_together()
        self._check_data()
        self._check_criterion()
        if (self.max_length or 0) % parse_mesh(self.mesh).get("context", 1):
            refuse(f"The context axis of mesh={self.mesh} must divide max_length={self.max_length}.")

    def _check_together(self) -> None:
        if self.max_steps == 0 or (self.max_steps < 0 and self.num_train_epochs == 0):
            refuse("The run would have no step. Set max_steps or num_train_epochs above 0.")
        for name in ("logging_steps", "eval_steps", "save_steps", "warmup_steps"):
            value = getattr(self, name)
            if value and value > 1 and not value.is_integer():
                refuse(f"{name} is a whole number of steps or a share below 1, not {value}.")
        if self.bf16 + self.fp16 + (self.dtype in ("bfloat16", "float16") and self.dtype != self.asked_dtype) > 1:
            refuse("dtype, bf16 and fp16 ask for different types. Set only one of them.")
        self._refuse_without_effect(lambda condition: condition is not PUSH and not condition.holds(self))
        if (steps := self.profile_steps) and not (len(steps) <= 2 and 1 <= steps[0] <= steps[-1]):
            refuse(f"profile_steps is one step, or the first and the last, not {steps}.")

    def _check_criterion(self) -> None:
        if self.load_best_model_at_end is None:
            self.load_best_model_at_end = not self.criterion.is_usual
        self.load_best_model_at_end |= bool(self.early_stopping_patience)
        if self.early_stopping_patience and not self.evaluates_on_the_way:
            refuse("early_stopping_patience would have no effect: the run evaluates only at its end. Set eval_steps.")
        if self.criterion.is_usual and self.criterion != Criterion.of(vars(self) | {"greater_is_better": None}):
            refuse(f"greater_is_better would make {self.criterion.words} the best. Name another metric_for_best_model.")
        if self.sweep == {}:
            refuse('sweep is empty. Give it a grid, as in {"learning_rate": [1e-4, 3e-4]}.')
        try:
            re.compile(self.answer_pattern or "")
        except re.error as error:
            refuse(f"answer_pattern is no regular expression: {error}.")

    def _check_data(self) -> None:
        if (held_out := self.eval_fraction or 0.0) == 1 or (held_out > 1 and not held_out.is_integer()):
            refuse(f"eval_fraction is a share below 1, or a whole number of examples above 1, not {held_out:g}.")
        if any(weight <= 0 for weight in self.dataset_weights or ()):
            refuse("dataset_weights must all be above 0. To leave a set out, remove it from dataset_name.")
        if not all(0 < fraction <= 1 for fraction in self.dataset_fractions or ()):
            refuse(
                "dataset_fractions must all be above 0 and at most 1. To leave a set out, remove it from "
                "dataset_name. To repeat one, use dataset_weights."
            )
        if self.dataset_streaming and min(self.dataset_fractions or [1]) < 1:
            refuse("dataset_fractions needs each set's size, which a stream does not tell. Use max_examples.")
        if isinstance(sets := self.eval_dataset_name, dict) and not all(name.strip() and sets[name] for name in sets):
            refuse('Each set in eval_dataset_name needs a name and data, as in {"maths": "maths.jsonl"}.')
        if self.system_prompt and not self.system_prompt.strip():
            refuse("system_prompt is only spaces. Write one, or give '' for none.")
        if self.chat_template is not None and self.chat_template_path is not None:
            refuse("The chat template is given twice: as chat_template and as chat_template_path. Keep one.")
        if self.chat_template is not None and "{{" not in self.chat_template:
            refuse(
                f"chat_template is a template's Jinja text, and {shown(self.chat_template)} writes no turn. "
                "Give a file, a tokenizer or chatml as chat_template_path."
            )
        pair = self.dataset_prompt_field or self.dataset_completion_field
        if sum(map(bool, (self.dataset_text_field, self.dataset_messages_field, pair))) > 1:
            refuse("Name the columns of one format only: a text, a conversation, or a prompt and a completion.")
        if self.dataset_columns and len(self.dataset_columns) == 1:  # typed as a,b
            self.dataset_columns = self.dataset_columns[0].split(",")
        for entry in self.dataset_filter or ():
            with noted():
                Filter.parse(entry)
        try:
            "".encode(self.dataset_encoding or "utf-8")
        except LookupError:
            refuse(f"dataset_encoding {self.dataset_encoding} is no encoding that Python knows.")

    def _refuse_without_effect(self, fails: Callable[[Condition], bool]) -> None:
        for entry in fields(self):
            failed = next(filter(fails, entry.metadata["needs"]), None)
            if failed and getattr(self, entry.name) != entry.default:
                refuse(f"{entry.name} would have no effect: {failed.otherwise.format_map(vars(self))}.")

    def check_adapter_is_left_alone(self) -> None:
        """For an adapter that is given as an object."""
        self._refuse_without_effect(lambda condition: condition is NEW_ADAPTER)

    def with_model(self) -> Self:
        """A trainer is told its model apart from its settings, and may be told to upload later. A run is not."""
        self._refuse_without_effect(lambda condition: condition is PUSH and not self.push_to_hub)
        if self.sweep:
            trials_of(self)
        elif not self.model_name_or_path:
            raise UserError("Set model_name_or_path: a run needs a model.")
        return self

    def for_devices(self, count: int) -> Self:
        """With batch sizes that are per device, for `count` devices that compute different sequences."""
        if not self.batch_is_global:
            return self
        batch_size, evaluated = self.per_device_train_batch_size, self.per_device_eval_batch_size
        if batch_size % count:
            raise UserError(
                f"per_device_train_batch_size is here the batch of all {count} devices, so {batch_size} cannot be."
            )
        sizes: dict[str, Any] = {
            "per_device_train_batch_size": batch_size // count,
            "per_device_eval_batch_size": evaluated and -(-evaluated // count),
        }
        return replace(self, batch_is_global=False, **sizes)

    def step_size(self, devices: int) -> int:
        """The global batch."""
        return devices * self.per_device_train_batch_size * self.gradient_accumulation_steps

    def examples_needed(self, devices: int) -> int:
        """The sequences of the data that max_steps take."""
        return self.max_steps * self.step_size(devices)

    @property
    def length_without_data(self) -> int | None:
        """For a plan."""
        return self.max_length

    @property
    def asked_dtype(self) -> str:
        """`dtype`, with the `bf16` and `fp16` switches applied."""
        return "bfloat16" if self.bf16 else "float16" if self.fp16 else self.dtype

    @property
    def sorts_all_tokens(self) -> bool:
        """For a mixture's experts, on every device. It is XLA's last resort, with no private call of torch_xla."""
        return self.xla_strategy == "fsdpv2" and self.experts_kernel == "plain"

    @property
    def group_size(self) -> int:
        """The examples of a record, which share a sequence. Each may have max_length tokens."""
        return 1

    @property
    def has_head(self) -> bool:
        """Whether a new layer, which gives scores, takes the output layer's place."""
        return False

    @property
    def record_parts(self) -> tuple[str, ...]:
        """What a record is made of. Each part has a dataset_*_field."""
        return "prompt", "completion"

    def for_tokens(self) -> Self:
        """Only the settings that declare `changes_tokens`. Reading another fails, so no tokens depend on it."""
        declared = {entry.name: entry.metadata["changes_tokens"] for entry in fields(self)}
        names = dict.fromkeys((*groups.OfSomeObjectives.__annotations__, "record_parts"), True) | declared
        return cast(Self, SimpleNamespace(**{name: getattr(self, name) for name in names if names[name]}))

    @property
    def sequence_length(self) -> int:
        return self.group_size * self.max_length

    @property
    def held_out_seed(self) -> int:
        return self.seed if self.split_seed is None else self.split_seed

    @property
    def eval_batch_size(self) -> int:
        return self.per_device_eval_batch_size or self.per_device_train_batch_size

    @property
    def remat(self) -> Remat:
        return True if self.gradient_checkpointing is None else self.gradient_checkpointing

    def checkpointed_by_default(self) -> Self:
        """For where a compiler may keep a layer's gathered or expanded weights, which no estimate counts."""
        return replace(self, gradient_checkpointing=self.remat)

    @property
    def chooses_template(self) -> bool:
        return bool(self.chat_template or self.chat_template_path)

    @property
    def evaluates_on_the_way(self) -> bool:
        return bool(self.eval_strategy in ("steps", "epoch") or self.eval_steps)

    @property
    def wants_evaluation(self) -> bool:
        is_judged = self.load_best_model_at_end or self.save_strategy == "best" or not self.criterion.is_usual
        has_metrics = self.grades_answers or self.metric_funcs
        return bool(self.evaluates_on_the_way or self.eval_on_start or is_judged or has_metrics)

    @property
    def criterion(self) -> Criterion:
        return Criterion.of(vars(self))

    @property
    def grades_answers(self) -> bool:
        """Whether an evaluation also answers the data's questions, and holds that against the data's answers."""
        if not isinstance(self, groups.AnswerSettings):
            return False
        is_asked = self.eval_generate or self.metric_funcs or self.answer_pattern
        return bool(is_asked or self.criterion.name.endswith(OF_ANSWERS))

    @property
    def peak_learning_rate(self) -> float:
        return self.default_rates[self.use_peft] if self.learning_rate is None else self.learning_rate


def check_name(name: str, kind: type[RunConfig]) -> None:
    known = [entry.name for entry in fields(kind)]
    if name not in known and name not in kind.other_names:
        remedy = did_you_mean(name, known) or f" `xlatune {kind.objective} --help` lists all."
        raise UserError(f"There is no setting {name}.{remedy}")


Config = TypeVar("Config", bound=RunConfig)


def taking_trls_names(kind: type[Config]) -> type[Config]:
    initialise = kind.__init__

    @functools.wraps(initialise)
    @all_at_once()
    def translating(self: RunConfig, output_dir: str | None = None, **given: Any) -> None:
        for name in given:
            with noted():
                check_name(name, type(self))
        if not output_dir:
            refuse("Set output_dir: a run needs a folder to save to.")
        known = {entry.name for entry in fields(self)}
        self.of_trl = {k: v for k, v in given.items() if k not in known and isinstance(v, str | int | float | None)}
        given = {name: value for name, value in self.translate(given).items() if name in known}
        if given.get("report_to") in ([], ["none"]):
            del given["report_to"]
        initialise(self, output_dir=output_dir or "", **given)

    kind.__init__ = translating  # type: ignore[method-assign]
    return kind
