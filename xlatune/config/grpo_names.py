"""The settings of TRL's GRPO and RLOO that are not ours. Each is translated, noted as idle, or refused."""

from collections.abc import Mapping
from typing import Any

from xlatune.config.mappings import mapping, only
from xlatune.config.refusals import refuse
from xlatune.config.values import plain
from xlatune.utils.console import say, warn

_OF_VLLM = frozenset(
    """
    use_vllm vllm_device vllm_dtype vllm_enable_prefix_caching vllm_enable_sleep_mode vllm_gpu_memory_utilization
    vllm_group_port vllm_importance_sampling_cap vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min
    vllm_importance_sampling_correction vllm_importance_sampling_mode vllm_max_model_len vllm_max_model_length
    vllm_mode vllm_model_impl vllm_sampling_params vllm_server_base_url vllm_server_host vllm_server_port
    vllm_server_timeout vllm_tensor_parallel_size
    """.split()  # noqa: SIM905
)
# They tune TRL's own machinery, or a choice that is refused below.
_IDLE = frozenset(
    """
    cache_implementation ds3_gather_for_generation entropy_coef_delta entropy_coef_max entropy_coef_min entropy_target
    log_multimodal log_unique_prompts num_completions_to_print ref_model_mixup_alpha ref_model_sync_steps
    sapo_temperature_neg sapo_temperature_pos transformers_continuous_batching_config use_liger_loss
    use_transformers_continuous_batching use_transformers_paged vespo_k_neg vespo_k_pos vespo_lambda_neg
    vespo_lambda_pos wandb_log_unique_prompts
    """.split()  # noqa: SIM905
)
_UNUSED = {
    "max_prompt_length": "No prompt is cut. To leave long ones out, set max_length.",
    "cast_lm_head_to_fp32": "The sampler and the trainer share one output layer, and their gap is corrected.",
    "log_completions_hub_repo": "log_completions writes completions.jsonl, and uploads nothing.",
}
_NO_BONUS, _UNCONSTRAINED = "The loss has no entropy bonus.", "Sampling follows no pattern. Reward the format."
# With the values that ask for what xlatune does.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "entropy_coef": ((0,), _NO_BONUS),
    "use_adaptive_entropy": ((0,), _NO_BONUS),
    "top_entropy_quantile": ((1,), "Every token of an answer is trained."),
    "off_policy_mask_threshold": ((), "Ratios are clipped, by epsilon."),
    "sync_ref_model": ((0,), "The reference is the model that the run starts from. For a new one, start another run."),
    "vllm_guided_decoding_regex": ((), _UNCONSTRAINED),
    "vllm_structured_outputs_regex": ((), _UNCONSTRAINED),
}
_SAMPLING = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")}
_SAMPLING |= dict.fromkeys(("max_new_tokens", "max_tokens"), "max_completion_length")
_OF_BEST = "metric_for_best_model", "greater_is_better"
NAMES = frozenset({*_OF_VLLM, *_IDLE, *_UNUSED, *_REFUSED, "generation_kwargs", "shuffle_dataset", *_OF_BEST})


def translate(given: Mapping[str, Any]) -> dict[str, Any]:
    """Only ours are left."""
    own = {name: value for name, value in given.items() if name not in NAMES}
    for name, value in given.items():
        if name in _REFUSED and plain(value) not in (None, *_REFUSED[name][0]):
            refuse(f"xlatune cannot honour {name}={str(value)[:200]}. {_REFUSED[name][1]}")
        elif name in _UNUSED and plain(value):
            warn(f"{name}={value} is not used. {_UNUSED[name]}")
    if plain(given.get("metric_for_best_model")) in ("loss", "eval_loss"):  # transformers fills it in
        say("A policy's loss says nothing of its quality. The best step is the one with the highest eval_reward.")
    else:
        own |= {name: given[name] for name in _OF_BEST if name in given}
    if of_vllm := sorted(name for name in given.keys() & _OF_VLLM if plain(given[name])):
        say(f"The model samples where it trains, with no vLLM, so these have no effect: {', '.join(of_vllm)}.")
    if idle := sorted(name for name in given.keys() & _IDLE if plain(given[name])):
        say(f"Not used, and with no effect on the result: {', '.join(idle)}.")
    if plain(given.get("shuffle_dataset")) == 0:
        own["train_sampling_strategy"] = "sequential"
    options = mapping("generation_kwargs", given.get("generation_kwargs"))
    options = {name: value for name, value in options.items() if (name, value) != ("do_sample", True)}
    only("generation_kwargs", options, " ".join([*_SAMPLING, "pad_token_id bos_token_id use_cache"]))
    return own | {_SAMPLING[name]: value for name, value in options.items() if name in _SAMPLING}
