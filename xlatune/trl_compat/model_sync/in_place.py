"""Put what a run has trained into a script's own model and tokenizer, as training them in place would have.

A weight gets new `data` before it is written to, so that `changes.recording` can keep the old.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import PeftModel, set_peft_model_state_dict

from xlatune.data.task import Task
from xlatune.export.rounding import SIXTEEN_BITS, narrowed
from xlatune.export.trained import Trained
from xlatune.model.lora.initial_adapter import InitialAdapter, active_name, adapter_of
from xlatune.trl_compat.model_sync.adapted import take_adapter_off, untie_for_merging
from xlatune.trl_compat.model_sync.loaded import OF_ADAPTER, bare
from xlatune.utils.filenames import ADAPTER_CONFIG


@contextmanager
def same_draws() -> Iterator[None]:
    """For new rows. A later run knows its model by the weights, and must find them again when a script restarts."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def take_tokenizer(own: Any, saved: Any, has_head: bool) -> None:
    if saved.get_added_vocab().keys() - own.get_added_vocab().keys():
        # Tokens cannot be taken out again, so they are added to copies of the parts that hold them.
        vars(own).update({name: copy.deepcopy(part) for name, part in vars(own).items() if "tok" in name})
    own.add_tokens(list(saved.added_tokens_decoder.values()))
    own.chat_template, own.eos_token = saved.chat_template, saved.eos_token
    if has_head:
        own.pad_token = saved.pad_token


@torch.no_grad()
def take_weights(model: Any, trained: Trained, tokens: int) -> Any:
    """`tokens` is the size of the run's tokenizer. Returns the model, or the PeftModel that now holds it."""
    base = bare(model)
    name = active_name(model) if getattr(model, "peft_config", None) else None
    must_grow = tokens > len(base.get_input_embeddings().weight)
    if name and (must_grow or not _has_layers_of(model, trained)):
        take_adapter_off(model)
    if must_grow:
        with same_draws():
            base.resize_token_embeddings(tokens, mean_resizing=False)
    if trained.is_adapter:
        model = _take_adapter(model, trained, name)
    else:
        _take_whole(base, trained)
    if task := Task.of_head(trained.facts):
        base.config.get_text_config().pad_token_id = task.pad_token_id
    untie_for_merging(model)
    return model.eval()


def _take_whole(base: Any, trained: Trained) -> None:
    result, named = trained.reader(base), list(base.named_parameters(remove_duplicate=False))
    for weight in base.parameters():
        name = next(key for key, other in named if other is weight and key in result)
        weight.data = torch.empty_like(weight).copy_(narrowed(result.read(name), weight.dtype, name, weight.cpu()))


def _take_adapter(model: Any, trained: Trained, name: str | None) -> Any:
    base = bare(model)
    layers = filter(None, (base.get_input_embeddings(), base.get_output_embeddings()))
    ends = {weight for layer in layers for weight in layer.parameters()}
    for path, weight in base.named_parameters():
        if "bias" in path or OF_ADAPTER.search(path) or (trained.buffers and weight in ends):
            weight.data = weight.data.clone()
    tensors = {key: tensor.make() for key, tensor in trained.weights.items()}
    has_layers = bool(getattr(base, "peft_config", None))
    if not has_layers:
        config = InitialAdapter.of_config(trained.files[ADAPTER_CONFIG]).config
        config.task_type = "SEQ_CLS" if Task.of_head(trained.facts) else config.task_type
        carried = {key: tensor.make() for key, tensor in trained.buffers.items()}
        with InitialAdapter(config, tensors | carried).as_folder() as own:  # the result has the published class's names
            adapted = PeftModel.from_pretrained(base, own, name or "default", is_trainable=True, torch_device="cpu")
        if isinstance(model, PeftModel):  # the script still holds this object
            vars(model).update(vars(adapted))
        elif not name:
            model = adapted
    kinds = {key: tensor.dtype for key, tensor in adapter_of(model)[1].items() if tensor.dtype in SIXTEEN_BITS}
    if has_layers or kinds:
        lead = "" if isinstance(model, PeftModel) else "base_model.model."
        tensors = {key.removeprefix(lead): narrowed(t, kinds.get(key, t.dtype), key) for key, t in tensors.items()}
        set_peft_model_state_dict(model, tensors, name or "default")
    return model


def _has_layers_of(model: Any, trained: Trained) -> bool:
    """The run may have given the adapter tokens, experts, or the second of two tied layers."""
    own, tensors = adapter_of(model)
    saved = InitialAdapter.of_config(trained.files[ADAPTER_CONFIG]).config
    is_alike = all(getattr(own, k) == getattr(saved, k) for k in ("trainable_token_indices", "ensure_weight_tying"))
    return is_alike and trained.weights.keys() <= tensors.keys() and not trained.facts["new_tokens"]
