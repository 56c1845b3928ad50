"""Plain transformers, peft and torch on one unpacked example at a time."""

from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.optimization import Adafactor
from trl.chat_template_utils import get_training_chat_template

from xlatune import SFTConfig
from xlatune.model.loading.files import ModelFiles
from xlatune.model.meta_model import MetaModel


def labelled(folder, records):
    if "input_ids" in records[0]:
        yield from ((torch.tensor([record["input_ids"]]), torch.tensor([record["labels"]])) for record in records)
        return
    tokenizer = AutoTokenizer.from_pretrained(folder)
    template = get_training_chat_template(tokenizer)
    for record in records:
        marked = tokenizer.apply_chat_template(
            record["messages"], chat_template=template, return_assistant_tokens_mask=True
        )
        ids = torch.tensor([marked["input_ids"]])
        yield ids, ids.masked_fill(torch.tensor([marked["assistant_masks"]]) == 0, -100)


def mean_loss(model, examples, **options):
    counts = [(labels[:, 1:] != -100).sum() for _, labels in examples]
    losses = [model(input_ids=ids, labels=labels, **options).loss for ids, labels in examples]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


def load(folder, **options):
    is_multimodal = "ConditionalGeneration" in Path(folder, "config.json").read_text()
    kind = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", **options)


def load_output(output, base):
    if Path(output, "adapter_config.json").exists():
        return PeftModel.from_pretrained(load(base), output).eval()
    return load(output)


def saved_loss(output, base, records):
    with torch.no_grad():
        return mean_loss(load_output(output, base), list(labelled(output, records))).item()


@torch.no_grad()
def scores(model, examples):
    hits = [(model(input_ids=ids).logits[:, :-1].argmax(-1) == labels[:, 1:]).sum() for ids, labels in examples]
    count = sum((labels[:, 1:] != -100).sum() for _, labels in examples)
    return {"loss": mean_loss(model, examples).item(), "mean_token_accuracy": (sum(hits) / count).item()}


def saved_scores(output, base, records):
    return scores(load_output(output, base), list(labelled(output, records)))


@torch.no_grad()
def greedy(model, prompts, count, stops):
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": list(stops), "repetition_penalty": 1.0}
    given = [torch.tensor([prompt]) for prompt in prompts]
    made = [model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options) for ids in given]
    return [tokens[0, len(prompt) :].tolist() for tokens, prompt in zip(made, prompts, strict=True)]


def train(settings, records, model=None, loss_of=mean_loss, examples=None, **adapter):
    """Every step takes all of `records`, at a rate that falls linearly. `adapter` is for peft's LoraConfig.

    Returns the losses, the gradient norms and, by saved name, the weights and the optimizer's state.
    """
    config = SFTConfig(**settings)
    model = model or load(config.model_name_or_path)
    if config.use_peft:
        model = _with_adapter(model, config, adapter)
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    groups = [
        {"params": [p for name, p in named.items() if "norm" not in name], "weight_decay": config.weight_decay},
        {"params": [p for name, p in named.items() if "norm" in name], "weight_decay": 0.0},
    ]
    if config.optim == "adafactor":
        optimizer = Adafactor(groups, lr=config.learning_rate, scale_parameter=False, relative_step=False)
    else:
        optimizer = torch.optim.AdamW(groups, lr=config.learning_rate, eps=config.adam_epsilon)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / config.max_steps)
    examples = examples or list(labelled(config.model_name_or_path, records))
    losses, norms = [], []
    routed = {"output_router_logits": True} if hasattr(model.config, "router_aux_loss_coef") else {}
    for _ in range(config.max_steps):
        optimizer.zero_grad()
        loss = loss_of(model, examples, **routed)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(named.values(), config.max_grad_norm).item())
        optimizer.step()
        schedule.step()
    if config.use_peft:
        named = get_peft_model_state_dict(model, named, save_embedding_layers=False)
    state = {name: p.detach() for name, p in named.items()}
    for name, p in named.items():
        state |= {f"{name}/{key}": value for key, value in optimizer.state[p].items() if key.startswith("exp_avg")}
    return losses, norms, state


def _with_adapter(model, config, changes):
    plain = {"r": config.lora_r, "lora_alpha": config.lora_alpha, "target_modules": "all-linear"}
    settings = LoraConfig(**plain | changes, use_dora=config.use_dora)
    model = get_peft_model(model, settings)
    # The random start is the one thing taken from xlatune.
    files = ModelFiles(config)
    files.has_vision = config.train_vision_tower
    meta_model = MetaModel(config, files, torch.float32)
    for weight in meta_model.trained:
        if "lora_A" in weight.name:
            model.get_parameter(weight.paths[0]).data.copy_(meta_model.read(weight))
    return model
