"""What makes a run the run that it is, and so what a resumed one must keep."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from xlatune.checkpoint import migrations
from xlatune.checkpoint.migrations import Corrections
from xlatune.config import RunConfig
from xlatune.config.criterion import Criterion
from xlatune.config.functions import FUNCTIONS, Function, for_each
from xlatune.config.registry import names_with
from xlatune.config.setting import Role
from xlatune.errors import OtherRun

LENGTH = names_with(Role.LENGTH)
# Of peft's config, what says where an adapter came from and not what it computes.
_PROVENANCE = ("peft_version", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "task_type")


def settings_of(config: RunConfig) -> dict[str, Any]:
    return json.loads(json.dumps(asdict(config) | {"learning_rate": config.peak_learning_rate}))


def adapter_settings_of(config: Any) -> dict[str, Any]:
    """Of a peft config."""
    values = json.loads(json.dumps(config.to_dict(), default=lambda v: sorted(v) if isinstance(v, set) else str(v)))
    return {name: value for name, value in values.items() if name not in _PROVENANCE}


def changed_settings(now: Mapping[str, Any], then: Mapping[str, Any], allowed: tuple[str, ...]) -> list[str]:
    # The last two are known by their effect: the length of a sequence, and the reference's content.
    free = {*names_with(Role.FREE, Role.INDIRECT), *allowed, "max_length", "ref_model_name_or_path"}
    if now["load_best_model_at_end"] and then["load_best_model_at_end"]:  # these decide which steps compete
        follows_logs = now["eval_strategy"] == "steps" and not now["eval_steps"]
        free -= {"eval_steps", *["eval_strategy"] * (not now["eval_steps"]), *["logging_steps"] * follows_logs}
        if not Criterion.of(now).is_usual:  # and these what they are judged by
            free -= {"answer_pattern", "eval_num_answers", "eval_max_new_tokens", "num_generations_eval"}
    free -= {"answer_pattern"} if "reward_funcs" in now else set()
    judged = [{"the measure of the best step": Criterion.of(settings).words} for settings in (now, then)]
    return _changed({name: value for name, value in now.items() if name not in free}, then) + _changed(*judged)


@dataclass(frozen=True)
class Identity:
    settings: dict[str, Any]
    model: str
    adapter: str | None  # the one that the run was given to start from
    data: str
    eval_data: str | None
    global_batch: int
    stream: list[str] = field(default_factory=list)  # the further stages of the data
    adapter_settings: dict[str, Any] = field(default_factory=dict)  # the given one's, as it was given
    chat_template: str | None = None
    date: str | None = None  # that its chat template writes
    objective: str = "sft"
    length: int | None = None  # max_length, or what the data made of it
    reference: str | None = None  # the content of one that is named, if that was stored
    batch_source: str = "dataset"
    functions: Mapping[str, str | None] = field(default_factory=dict)  # the source of the user's, by their names
    # These are not stored.
    if_data_differs: str | None = None
    corrections: Corrections = Corrections()

    @classmethod
    def read(cls, facts: Mapping[str, Any]) -> "Identity":
        prints = facts["fingerprints"]
        return cls(
            migrations.settings_in(facts),
            prints["model"],
            prints["adapter"],
            prints["data"],
            prints["eval_data"],
            facts["global_batch"],
            prints.get("stream", []),
            facts.get("given_adapter", {}),
            prints.get("chat_template"),
            facts.get("reading", {}).get("date"),
            facts.get("objective", "sft"),
            facts["settings"]["max_length"] or facts["reading"]["length"],
            prints.get("reference"),
            facts.get("batch_source", cls.batch_source),
            facts.get("functions", {}),
            migrations.remedy_for_other_data(facts),
        )

    def earlier(self, record: Mapping[str, Any]) -> "Identity":
        """That of a stored run, to compare this one with."""
        return Identity.read(self.corrections.applied(record, self.facts()))

    def facts(self) -> dict[str, Any]:
        names = ("model", "adapter", "data", "eval_data", "stream", "chat_template", "reference")
        return {
            "objective": self.objective,
            "batch_source": self.batch_source,
            "settings": self.settings,
            "given_adapter": self.adapter_settings,
            "fingerprints": {name: getattr(self, name) for name in names},
            "global_batch": self.global_batch,
        } | ({"functions": dict(self.functions)} if self.functions else {})

    def changed_functions(self, record: Mapping[str, Any]) -> list[str]:
        """A run may go on with them, since one that failed must be fixed."""
        then = record.get("functions", {})
        return [name for name, digest in self.functions.items() if then.get(name, digest) != digest]

    def differences(self, earlier: "Identity", devices: int, allowed: tuple[str, ...] = ()) -> list[str]:
        found = changed_settings(self.settings, earlier.settings, allowed)
        found += _changed({"the objective": self.objective}, {"the objective": earlier.objective})
        found += _changed({"the batch source": self.batch_source}, {"the batch source": earlier.batch_source})
        found += _changed({"max_length": self.length}, {"max_length": earlier.length})
        names = [{"ref_model_name_or_path": run.settings.get("ref_model_name_or_path")} for run in (self, earlier)]
        if not (self.reference and earlier.reference):
            found += _changed(*names)
        elif self.reference != earlier.reference:
            teacher, name = map(earlier.settings.get, ("teacher_model_name_or_path", "ref_model_name_or_path"))
            found.append(f"the {'teacher' if teacher else 'reference'} differs from {teacher or name} as it was then")
        if self.model != earlier.model:
            found.append(f"the base model differs from {earlier.settings['model_name_or_path']} as it was then")
        of_adapter = _changed(self.adapter_settings, earlier.adapter_settings)
        found += [f"the adapter's {line}" for line in of_adapter]
        if self.adapter != earlier.adapter and not of_adapter:
            found.append("the adapter that it was given to start from differs")
        stages = zip([self.data, *self.stream], [earlier.data, *earlier.stream], strict=False)
        # Another seed or max_length changes the sequences too.
        if any(now != then for now, then in stages) and not found:
            found.append(
                f"the training data differs from {earlier.settings['dataset_name'] or 'what was passed'} "
                "as it was tokenised then"
            )
            if earlier.date and not earlier.settings["dataset_name"]:
                found.append(f"(a script that applies this chat template itself must give it the date {earlier.date})")
            found += filter(None, [earlier.if_data_differs])
        if self.settings["load_best_model_at_end"] and self.eval_data != earlier.eval_data and not found:
            found.append("the evaluation data differs, so load_best_model_at_end cannot compare steps")
        if self.global_batch != earlier.global_batch:
            unit = "answers" if "max_completion_length" in self.settings else "sequences"
            unit = self.batch_source if "truncation_side" in self.settings else unit
            remedy = _keeping(earlier.global_batch, devices, self.settings["per_device_train_batch_size"])
            found += [f"the global batch was {earlier.global_batch} {unit} and is now {self.global_batch}: {remedy}"]
        return found

    def differences_in_result(self, run: Mapping[str, Any]) -> list[str]:
        """A run may go on with these changed, but its finished result is not the one that is now asked for."""
        settings, found = self.settings, []
        dtype = "bfloat16" if settings["bf16"] else "float16" if settings["fp16"] else settings["dtype"]
        if dtype not in ("auto", run["dtype"]):
            found.append(f"dtype was {run['dtype']!r} and is now {dtype!r}")
        if Identity.read(run).chat_template not in (None, self.chat_template):
            found.append("the chat template differs from the one in the result")
        return found + [f"the function {name} has changed" for name in self.changed_functions(run)]


def _changed(now: Mapping[str, Any], then: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} was {then[name]!r} and is now {value!r}"
        for name, value in now.items()
        if name in then and _plain(name, value) != _plain(name, then[name])
    ]


def _plain(name: str, value: Any) -> Any:
    if name == "optim":
        return value.partition("_")[0]  # the spellings of AdamW
    if name in FUNCTIONS:
        return for_each(lambda text: Function(text).name, value)
    is_a_set = name.startswith(("lora_", "target_", "exclude_", "modules_", "layers_")) and isinstance(value, list)
    return sorted(value) if is_a_set else value


def _keeping(global_batch: int, devices: int, per_device: int) -> str:
    if global_batch % devices:
        return f"{devices} devices cannot make it, so use a count that divides {global_batch}"
    share = global_batch // devices
    batch_size = max(size for size in range(1, min(per_device, share) + 1) if share % size == 0)
    return f"per_device_train_batch_size={batch_size} with gradient_accumulation_steps={share // batch_size} keeps it"


def refuse(what: object, differences: list[str], remedy: str, model_differs: bool = False) -> OtherRun:
    lines = [f"{what} belongs to another run:", *(f"  {line}" for line in differences), remedy]
    return OtherRun("\n".join(lines), model_differs)
