"""A result in plain transformers, and its answers. It keeps its own cache; tokens are chosen as on a device."""

from contextlib import nullcontext
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    GenerationConfig,
    LogitsProcessorList,
    StoppingCriteriaList,
)
from transformers.modeling_layers import GenericForSequenceClassification

from xlatune.data.task import Task
from xlatune.generation.chooser import CpuChooser, Rows
from xlatune.generation.generator import Events, Request, going_on
from xlatune.generation.sampling import Sampling
from xlatune.model import heads
from xlatune.model.loading.empty import auto_class
from xlatune.model.loading.files import files_of
from xlatune.model.loading.tasks import task_in
from xlatune.model.lora import key_mapping
from xlatune.model.lora.initial_adapter import InitialAdapter
from xlatune.model.loss import LossOps
from xlatune.utils.filenames import ADAPTER_CONFIG, GENERATION, TASK


def load_plain(name: str, device_map: str, has_vision: bool = False, **source: Any) -> Any:
    return auto_class(AutoConfig.from_pretrained(name, **source), name, has_vision).from_pretrained(
        name, device_map=device_map, **source
    )


def load_classifier(name: str, device_map: str, task: Task, **source: Any) -> Any:
    """As the snippet in its card does."""
    config = AutoConfig.from_pretrained(name, **source)
    config.id2label, config.problem_type = dict(enumerate(task.labels)), task.problem_type
    config.label2id = {label: number for number, label in enumerate(task.labels)}
    config.get_text_config().pad_token_id = task.pad_token_id
    kind: Any = AutoModelForSequenceClassification
    if not heads.own_class(config):
        model = key_mapping.classes_of(files_of(name, source.get("revision"), source["trust_remote_code"]))[0]
        bases = GenericForSequenceClassification, heads.pretrained_base(model)
        kind = type("Classifier", bases, {"base_model_prefix": model.base_model_prefix, "__module__": __name__})
    return kind.from_pretrained(name, config=config, device_map=device_map, ignore_mismatched_sizes=True, **source)


def take_generation_config(model: Any, folder: str) -> None:
    """A result has none if its base has none, and the run changed nothing in it."""
    if files_of(folder, None, False).has(GENERATION):
        model.generation_config = GenerationConfig.from_pretrained(folder)


def load_result(
    folder: str,
    trust_remote_code: bool = False,
    is_trainable: bool = False,
    has_vision: bool = False,
    base: str | None = None,
    device: str | None = None,
) -> tuple[Any, Any]:
    """The model and its tokenizer, on a GPU if there is one. A TPU would compile for each new length.

    `base` stands in for the model that an adapter names.
    """
    own, device = files_of(folder, None, trust_remote_code), device or ("auto" if torch.cuda.is_available() else "cpu")
    task = task if own.has(TASK) and (task := task_in(own)) and task.has_head else None

    def load(name: str, **source: Any) -> Any:
        source |= {"trust_remote_code": trust_remote_code}
        return load_classifier(name, device, task, **source) if task else load_plain(name, device, has_vision, **source)

    if not own.has(ADAPTER_CONFIG):
        return load(folder), own.tokenizer()
    adapter = PeftConfig.from_pretrained(folder)
    files = files_of(base or adapter.base_model_name_or_path, adapter.revision, trust_remote_code)
    tokenizer = (own if own.has("tokenizer_config.json") else files).tokenizer()
    model = load(files.name, revision=adapter.revision)
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    take_generation_config(model, folder)
    with nullcontext(folder) if task else InitialAdapter.load(folder).for_model(model, files).as_folder() as named:
        adapted = PeftModel.from_pretrained(model, named, is_trainable=is_trainable, torch_device=str(model.device))
        return adapted.eval(), tokenizer


def generate_with(model: Any, request: Request, sampling: Sampling, events: Events) -> None:
    chooser, goes_on = CpuChooser(LossOps(), sampling.filters), True

    def choose(tokens: Tensor, scores: Tensor) -> Tensor:
        nonlocal goes_on
        own = (torch.tensor([one], dtype=torch.int32) for one in (request.key, len(request.answer)))
        rows = Rows(torch.tensor([sampling.numbers], dtype=torch.float32), next(own), next(own), tokens.cpu())
        token, log_prob = chooser(scores.float().cpu(), rows)
        request.add(token.tolist(), log_prob.tolist(), events)
        goes_on = bool(going_on([request], sampling, events))
        events.progress(int(not goes_on), 1)
        return torch.full_like(scores, -torch.inf).index_fill(1, token.to(tokens), 0)

    def must_return(tokens: Tensor, scores: Tensor, **_: Any) -> Tensor:
        """Also after a follow-up, which transformers reads together with all that came before it."""
        return torch.tensor([not goes_on or request.answer.log_probs[-1] is None], device=tokens.device)

    while goes_on:
        tokens = torch.tensor([request.prompt + request.answer], device=model.device)
        model.generate(
            input_ids=tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=request.left,
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            eos_token_id=list(sampling.stop_tokens or ()) or None,
            logits_processor=LogitsProcessorList([choose]),
            stopping_criteria=StoppingCriteriaList([must_return]),
        )
