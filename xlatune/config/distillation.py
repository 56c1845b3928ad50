"""The settings of distillation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from xlatune.config import grpo_names
from xlatune.config.groups import FIXED, INDIRECT, AnswerSettings, NoneUntilSetUp
from xlatune.config.mappings import four_bit_settings, mapping, only
from xlatune.config.refusals import refuse
from xlatune.config.run import RunConfig, taking_trls_names
from xlatune.config.setting import Condition, setting
from xlatune.config.sft import SFTSettings
from xlatune.config.values import plain
from xlatune.errors import UserError
from xlatune.utils.console import warn

_OF_DATA = Condition(lambda c: c.lmbda < 1, "with lmbda=1 the data's answers are not read. Lower lmbda")
_OWN = Condition(lambda c: c.lmbda > 0, "with lmbda=0 the student samples nothing")
_PROMPTS = Condition(lambda c: c.lmbda == 1, "only prompts take it. Give each record a column of that name")
_NO_TOOLS = "The student answers in one turn."
_REFUSED = dict.fromkeys(("tools", "environment_factory", "max_tool_calling_iterations"), _NO_TOOLS)
_REFUSED["seq_kd"] = "For the teacher's own answers, run `xlatune generate` with it, and distil on that file."
_NAMES = grpo_names.NAMES - {"metric_for_best_model", "greater_is_better"}
_NAMES |= {*_REFUSED, "teacher_model_init_kwargs", "log_completions", "max_new_tokens"}
_ASSUMED_PROMPT = 512  # tokens


@dataclass(kw_only=True)
class DistillationSettings:
    """The teacher, for `xlatune distill` only."""

    teacher_model_name_or_path: str | None = setting(INDIRECT, None, "A model, an export or a run. Required.")
    teacher_model_revision: str | None = setting(INDIRECT, None, "The branch, tag or commit of one on the hub.")
    teacher_load_in_4bit: bool = setting(FIXED, False, "Hold its linears and experts in 4 bits.")
    beta: float = setting(FIXED, 1.0, "0 is forward KL, 1 reverse KL, and between them Jensen-Shannon's.", least=0)
    lmbda: float = setting(FIXED, 1.0, "The share of the student's own answers. The rest are the data's.", least=0)
    label_loss_weight: float = setting(
        FIXED, 0.0, "Add this much of the cross-entropy of the data's answers.", least=0, needs=[_OF_DATA]
    )
    temperature: float = setting(FIXED, 1.0, "Of both distributions, and of sampling.", least=1e-9)
    max_completion_length: int = setting(FIXED, 512, "The most tokens in the student's answer.", least=1)
    top_k: int | None = setting(FIXED, 0, "Sample among this many tokens; 0 keeps all.", least=0, needs=[_OWN])
    top_p: float = setting(FIXED, 1.0, "Sample among the tokens that have this share.", least=1e-9, needs=[_OWN])
    min_p: float | None = setting(FIXED, None, "Or this share of the top probability.", least=0, needs=[_OWN])
    repetition_penalty: float = setting(FIXED, 1.0, "As in transformers.", least=1e-9, needs=[_OWN])
    chat_template_kwargs: dict[str, Any] | None = setting(
        FIXED, None, 'Such as {"enable_thinking": false}.', needs=[_PROMPTS]
    )
    per_device_train_batch_size: int = setting(INDIRECT, 8, "Answers a device and micro-batch.", least=1)
    max_length: int | NoneUntilSetUp = setting(FIXED, None, "Of a prompt with its answer. Unset: all fit.", least=2)
    disable_dropout: bool = setting(FIXED, False, "Train with no dropout.")


@taking_trls_names
@dataclass(kw_only=True)
class DistillationConfig(DistillationSettings, AnswerSettings, SFTSettings, RunConfig):
    """Every setting of distillation, as a keyword. `xlatune distill --help` lists them."""

    objective: ClassVar[str] = "distill"
    default_rates: ClassVar = 1e-6, 2e-4
    counts_examples: ClassVar = True
    own_names: ClassVar[frozenset[str]] = _NAMES
    other_names: ClassVar[frozenset[str]] = RunConfig.other_names | own_names
    tools: ClassVar = None  # the reader of prompts asks for these
    environment_factory: ClassVar = None

    @classmethod
    def translate_own(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        own = dict(given)
        for name, remedy in _REFUSED.items():
            if plain(own.pop(name, None)):
                refuse(f"xlatune cannot honour {name} in distillation. {remedy}")
        if isinstance(own.get("teacher_model_name_or_path"), Mapping):
            raise UserError("A run has one teacher. Give teacher_model_name_or_path one name, and no mapping.")
        if plain(own.pop("log_completions", None)):
            warn("log_completions is not used. To see answers during the run, set sample_prompts.")
        if most := own.pop("max_new_tokens", None):  # GKD's name
            own["max_completion_length"] = most
        best = {name: own.pop(name) for name in ("metric_for_best_model", "greater_is_better") if name in own}
        of_teacher = _of_teacher(own.pop("teacher_model_init_kwargs", None))
        return grpo_names.translate(own) | of_teacher | best

    def _check_together(self) -> None:
        super()._check_together()
        if 0 < self.lmbda < 1 and not (self.assistant_only_loss and self.completion_only_loss):
            refuse("The student answers prompts, so only answers can carry loss. Remove the _only_loss settings.")
        if max(self.beta, self.lmbda, self.top_p, self.min_p or 0) > 1:
            refuse("beta, lmbda, top_p and min_p are from 0 to 1.")

    def with_model(self) -> Self:
        if not (self.teacher_model_name_or_path or self.sweep):
            raise UserError("Set teacher_model_name_or_path: distillation needs a teacher.")
        return super().with_model()

    @property
    def length_without_data(self) -> int:
        return self.max_length or -(-(_ASSUMED_PROMPT + self.max_completion_length) // 512) * 512


def _of_teacher(given: Any) -> dict[str, Any]:
    """It computes in the student's type."""
    options = mapping("teacher_model_init_kwargs", given)
    idle = "dtype torch_dtype attn_implementation use_cache device_map low_cpu_mem_usage trust_remote_code"
    only("teacher_model_init_kwargs", options, f"revision quantization_config {idle}")
    found = {"teacher_model_revision": options["revision"]} if options.get("revision") else {}
    if (rounding := options.get("quantization_config")) is not None:
        if four_bit_settings(rounding).get("bnb_4bit_quant_type", "nf4") != "nf4":
            warn("The teacher's 4-bit format is nf4, whatever teacher_model_init_kwargs says.")
        found["teacher_load_in_4bit"] = True
    return found
