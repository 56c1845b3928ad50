"""What makes a run the run that it is, and so what a resumed one must keep."""

import json
from dataclasses import asdict, dataclass, fields
from typing import Any

from xlatune.config import SFTConfig
from xlatune.errors import UserError

# A run may change these as it moves between machines. The model and the data are known by their
# content, and the batch by its global size. Every other setting shapes the result.
MAY_CHANGE = frozenset(
    """
    model_name_or_path adapter_name_or_path model_revision trust_remote_code dtype bf16 fp16
    dataset_name dataset_config dataset_train_split dataset_test_split eval_dataset_name dataset_num_proc
    chat_template_path dataset_encoding dataset_columns dataset_streaming
    per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps gradient_checkpointing
    output_dir overwrite_output_dir resume_from_checkpoint logging_steps eval_strategy eval_steps eval_on_start
    save_strategy save_steps save_minutes save_total_limit max_minutes load_best_model_at_end
    push_to_hub hub_model_id hub_private_repo
    backend num_devices mesh attention_kernel xla_strategy torch_compile compilation_cache
    auto_fit device_memory_gib scan_layers batch_is_global
    report_to run_name sample_prompts profile_steps
    """.split()  # noqa: SIM905
)
LENGTH = ("max_steps", "num_train_epochs")


@dataclass(frozen=True)
class Identity:
    settings: dict[str, Any]
    model: str
    adapter: str | None  # the one that the run was given to start from
    data: str
    eval_data: str | None
    global_batch: int

    @classmethod
    def of(
        cls, config: SFTConfig, model: str, adapter: str | None, data: str, eval_data: str | None, global_batch: int
    ) -> "Identity":
        settings = json.loads(json.dumps(asdict(config) | {"learning_rate": config.peak_learning_rate}))
        return cls(settings, model, adapter, data, eval_data, global_batch)

    @classmethod
    def read(cls, facts: dict[str, Any]) -> "Identity":
        """A setting that is newer than the record had its default then."""
        defaults = {entry.name: entry.default for entry in fields(SFTConfig)}
        prints = facts["fingerprints"]
        return cls(
            defaults | facts["settings"],
            prints["model"],
            prints["adapter"],
            prints["data"],
            prints["eval_data"],
            facts["global_batch"],
        )

    def facts(self) -> dict[str, Any]:
        prints = {"model": self.model, "adapter": self.adapter, "data": self.data, "eval_data": self.eval_data}
        return {"settings": self.settings, "fingerprints": prints, "global_batch": self.global_batch}

    def differences(self, earlier: "Identity", devices: int, allowed: tuple[str, ...] = ()) -> list[str]:
        found = [
            f"{name} was {earlier.settings[name]!r} and is now {value!r}"
            for name, value in self.settings.items()
            if name not in MAY_CHANGE
            and name not in allowed
            and _plain(name, value) != _plain(name, earlier.settings[name])
        ]
        if self.model != earlier.model:
            found.append(f"the base model differs from {earlier.settings['model_name_or_path']} as it was then")
        if self.adapter != earlier.adapter:
            found.append("the adapter that it was given to start from differs")
        if self.data != earlier.data and not found:  # another seed or max_length changes the rows too
            found.append(
                f"the training data differs from {earlier.settings['dataset_name'] or 'what was passed'} "
                "as it was tokenised then"
            )
        if self.settings["load_best_model_at_end"] and self.eval_data != earlier.eval_data and not found:
            found.append("the evaluation data differs, so load_best_model_at_end cannot compare losses")
        if self.global_batch != earlier.global_batch:
            cure = _keeping(earlier.global_batch, devices, self.settings["per_device_train_batch_size"])
            found.append(f"the global batch was {earlier.global_batch} rows and is now {self.global_batch}: {cure}")
        return found


def _plain(name: str, value: Any) -> Any:
    if name == "optim":
        return value.partition("_")[0]  # the spellings of AdamW
    return sorted(value) if name.startswith("lora_") and isinstance(value, list) else value


def _keeping(global_batch: int, devices: int, per_device: int) -> str:
    if global_batch % devices:
        return f"{devices} devices cannot make it, so use a count that divides {global_batch}"
    share = global_batch // devices
    rows = max(size for size in range(1, min(per_device, share) + 1) if share % size == 0)
    return f"per_device_train_batch_size={rows} with gradient_accumulation_steps={share // rows} keeps it"


def refuse(what: object, differences: list[str], cure: str) -> UserError:
    return UserError("\n".join([f"{what} belongs to another run:", *(f"  {line}" for line in differences), cure]))
