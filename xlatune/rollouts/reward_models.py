"""A model's score as a reward. It lies on the devices beside the policy if both fit, and else on the host."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from xlatune.backends.contract import Backend, Job
from xlatune.classification.scoring import TextScorer, shape_for
from xlatune.config import RolloutConfig, RunConfig
from xlatune.data.task import Task
from xlatune.errors import UserError, first_line
from xlatune.generation.on_host import load_result
from xlatune.grading.rollout import Rollout
from xlatune.model.checks.capabilities import limits_of
from xlatune.model.loading.files import files_of
from xlatune.model.loading.tasks import task_in
from xlatune.model.quantization.four_bit import FourBitLinear
from xlatune.objectives.sft import SFT
from xlatune.training import models
from xlatune.training.engine import Engine
from xlatune.utils.filenames import ADAPTER_CONFIG, TASK

_TOKENS_AT_A_TIME = 4096  # on a device


class ModelReward:
    """A sequence classification model's one score, of the prompt with its answer."""

    seconds = 0.0  # that the devices took for the last batch

    def __init__(self, model: Any, tokenizer: Any, config: RolloutConfig) -> None:
        """`model` is a name, or one that is loaded and stays where it is."""
        self._given, self._config, self.name = model, config, model if isinstance(model, str) else model.name_or_path
        self._files = files_of(self.name, None, config.trust_remote_code) if isinstance(model, str) else None
        self._engine: Engine | None = None
        self._task: Task | None = None  # if xlatune can run it
        self._scores: list[float] = []
        try:
            self._tokenizer = tokenizer or AutoTokenizer.from_pretrained(
                self.name, trust_remote_code=config.trust_remote_code
            )
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot load the reward model {self.name}: {first_line(error)}") from None
        with suppress(UserError):
            self._task = task_in(self._files) if self._files else None
        if self._task and (len(self._task.labels) > 1 or not self._task.has_head):
            raise UserError(f"{self.name} is no reward model: it has {len(self._task.labels)} outputs, and not one.")

    def describe(self, dtype: torch.dtype, four_bit_layer: type[FourBitLinear] | None, has_weights: bool = True) -> int:
        """Build it with no weights. Returns their bytes, or 0 if only transformers can run it."""
        if not (self._files and self._task):
            return 0
        settings = {name: getattr(self._config, name) for name in ("trust_remote_code", "max_length", "xla_strategy")}
        config = RunConfig(output_dir=self.name, model_name_or_path=self.name, use_peft=True, **settings)
        config = models.with_base(config, self._files) if self._files.has(ADAPTER_CONFIG) else config
        files = files_of(config.model_name_or_path, config.model_revision, config.trust_remote_code, self._task)
        files.config_only, self._own_config = not has_weights, config
        self._saved = models.published(self._files, files, config, len(self._tokenizer), dtype, four_bit_layer)
        return sum(weight.nbytes for weight in self._saved.meta_model.weights)

    def put_beside(self, backend: Backend) -> None:
        """Every process must call it."""
        (meta_model, weights, carried), kernels = self._saved, ("attention_kernel", "experts_kernel", "torch_compile")
        config = replace(self._own_config, **{name: getattr(self._config, name) for name in kernels})
        shape = self._shape(1, backend)._replace(longest_example=2**30)
        job = Job(config, meta_model, SFT(), shape, saved=weights, carried=carried, only_scores=True)
        self._engine = Engine.for_inference(backend.twin(), job)
        self._engine.load()

    def unload(self) -> None:
        if self._engine:
            self._engine.unload()
        self._engine = None

    def _shape(self, longest: int, backend: Backend) -> Any:
        assert self._task
        positions, parts = self._positions, backend.mesh.context
        if positions and longest > positions:
            raise UserError(f"An answer with its prompt has {longest:,} tokens, and {self.name} takes {positions:,}.")
        shape = shape_for(self._task, longest, min(self._config.max_length, positions or 2**31), 1, parts, positions)
        return shape._replace(sequences_per_device=max(1, _TOKENS_AT_A_TIME // shape.length))

    @cached_property
    def _positions(self) -> int | None:
        return limits_of(self._saved.meta_model.files).positions

    def score_on_the_devices(self, rollouts: Sequence[Rollout]) -> None:
        """If it is there. Every process must call it, and the first then calls the reward itself."""
        if not (self._engine and self._task):
            return
        started, backend = time.monotonic(), self._engine.backend
        each = backend.process_group.first(lambda: [self._tokens(r.record.prompt, r.completion) for r in rollouts])
        padding, texts = self._task.pad_token_id, [np.array(tokens, np.int32) for tokens in each]
        texts = [tokens[: 1 + max(np.flatnonzero(tokens != padding), default=0)] for tokens in texts]
        scorer = TextScorer(self._engine, self._task, self._shape(max(map(len, texts)), backend))
        self._scores, self.seconds = scorer.outputs(texts)[:, 0].tolist(), time.monotonic() - started

    def _tokens(self, prompt: Any, completion: Any) -> list[int]:
        """A text as TRL gives it, unless the model is known to have been trained on it in another form."""
        text, task = prompt + completion, self._task if self._files and self._files.has(TASK) else None
        if isinstance(text, str) and task and task.is_reward and task.uses_chat_template:
            text = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
        if not isinstance(text, str) and task and task.is_reward and not task.uses_chat_template:
            raise UserError(
                f"{self.name} was trained on plain text, so its scores of conversations would mean little. "
                "Train it with use_chat_template=true, or give the prompts as text with use_chat_template=false."
            )
        if not isinstance(text, str):
            text = self._tokenizer.apply_chat_template(text, tokenize=False, **self._config.chat_template_kwargs or {})
        elif task:
            return self._tokenizer(text + self._tokenizer.eos_token * task.is_reward)["input_ids"]
        return self._tokenizer(text, add_special_tokens=False)["input_ids"]

    def load_on_the_host(self) -> None:
        if not self._engine:
            _ = self._on_host

    @cached_property
    def _on_host(self) -> Any:
        if not self._files:
            return self._given.eval()
        trusts = self._config.trust_remote_code
        if self._files.has(TASK):
            return load_result(self.name, trusts, device="cpu")[0]
        try:
            model, found = AutoModelForSequenceClassification.from_pretrained(
                self.name, num_labels=1, trust_remote_code=trusts, output_loading_info=True
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(f"Cannot load the reward model {self.name}: {first_line(error)}") from None
        if missing := sorted(found["missing_keys"]):
            raise UserError(f"{self.name} is no reward model: it lacks {missing[0]}, so its scores would be random.")
        return model

    @property
    def may_lie_on_the_devices(self) -> bool:
        return bool(self._task)

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **_: Any) -> list[float]:
        """On the host one at a time, so that it needs no padding token."""
        if self._engine:
            return self._scores
        model, each = self._on_host, map(self._tokens, prompts, completions)
        return [model(input_ids=torch.tensor([tokens], device=model.device)).logits[0, 0].item() for tokens in each]
