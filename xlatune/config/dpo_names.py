"""The settings of TRL's preference trainers that are not ours. Each is translated, noted as idle, or refused."""

from collections.abc import Mapping
from typing import Any

from xlatune.config.refusals import refuse
from xlatune.config.values import coerce, plain
from xlatune.utils.console import say, warn

_ONE_LIMIT = "max_length bounds a prompt with its answer, and a longer one keeps its start."
_UNUSED = {
    **dict.fromkeys(("max_prompt_length", "max_completion_length", "max_target_length"), _ONE_LIMIT),
    "generate_during_eval": "Use sample_prompts.",
    "ref_model_init_kwargs": "The reference is loaded as the model is.",
}
# They tune TRL's own machinery, or a choice that is refused below.
_IDLE = frozenset(
    """
    base_model_attribute_name discopop_tau f_alpha_divergence_coef force_use_ref_model label_pad_token_id padding_value
    precompute_ref_batch_size precompute_ref_log_probs ref_model_mixup_alpha ref_model_sync_steps use_liger_loss
    use_logits_to_keep
    """.split()  # noqa: SIM905
)
_ONE_ADAPTER = "Train the SFT adapter on, as adapter_name_or_path. It is then the reference too."
_REFUSED = {
    "f_divergence_type": "The divergence is DPO's own, reverse_kl.",
    "is_encoder_decoder": "xlatune trains causal language models.",
    "ld_alpha": "Every token of an answer counts alike. simpo and ipo take the mean over them.",
    "model_adapter_name": _ONE_ADAPTER,
    "ref_adapter_name": _ONE_ADAPTER,
    "reference_free": "Use loss_type simpo or orpo.",
    "sync_ref_model": "The reference is computed once. For a new one, start a run from the result.",
    "tools": "Give each record a column of tools.",
    "use_weighting": "Every pair counts alike.",
}
_SFT_TERMS = ("rpo_alpha", "cpo_alpha")
# With the one value that a preference allows.
_OF_SFT = {"assistant_only_loss": True, "completion_only_loss": True, "dataset_text_field": None}
NAMES = frozenset({*_UNUSED, *_IDLE, *_REFUSED, *_SFT_TERMS, *_OF_SFT, "split_long_text"})


def translate(given: Mapping[str, Any]) -> dict[str, Any]:
    """Only ours are left."""
    own = {name: value for name, value in given.items() if name not in NAMES}
    on = {name: value for name, value in given.items() if name in NAMES and plain(value) not in (None, 0, "reverse_kl")}
    if wrong := [name for name, value in _OF_SFT.items() if plain(given.get(name, value)) != value]:
        refuse(f"A preference is between answers. Remove {' and '.join(wrong)}.")
    for name, value in on.items():
        if name in _REFUSED:
            refuse(f"xlatune cannot honour {name}={str(value)[:200]}. {_REFUSED[name]}")
        elif name in _UNUSED:
            warn(f"{name}={value} is not used. {_UNUSED[name]}")
        elif name in _SFT_TERMS:
            kinds = coerce("loss_type", own.get("loss_type", "sigmoid"), list[str])
            weights = coerce("loss_weights", own.get("loss_weights"), list[float] | None) or [1.0] * len(kinds)
            own |= {"loss_type": [*kinds, "sft"], "loss_weights": [*weights, coerce(name, value, float)]}
    if idle := sorted(on.keys() & _IDLE):
        say(f"Not used, and with no effect on the result: {', '.join(idle)}.")
    return own
