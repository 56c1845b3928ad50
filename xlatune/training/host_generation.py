"""A run's two models in plain transformers, for those that cannot generate on the training device."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Literal

import torch
from upath import UPath

from xlatune.checkpoint.record import read_run
from xlatune.config import RunConfig
from xlatune.errors import UserError
from xlatune.export import export
from xlatune.generation.generator import Events, Generator, Request
from xlatune.generation.on_host import generate_with, load_plain, load_result
from xlatune.generation.sampling import Sampling
from xlatune.utils import storage

Side = Literal["base", "tuned"]


class HostModels(Generator):
    """It holds one model at a time, and loads that when it is first asked."""

    def __init__(
        self, source: UPath, config: RunConfig, stop_tokens: Sequence[int], positions: int | None, start: str | None
    ) -> None:
        """`start` is an adapter that the base has in place."""
        super().__init__(stop_tokens, positions)
        self._source, self._config, self._start = source, config, start
        self._side: Side = "tuned"
        self._model: Any = None

    def use(self, side: Side, start: str | None = None) -> None:
        """`start` may be told as late as this."""
        if side != self._side and not self._config.use_peft:
            self._model = None
        self._side, self._start = side, self._start or start

    def _generate(self, groups: list[list[Request]], sampling: Sampling, events: Events) -> None:
        if any(group[0].prompt.images for group in groups):
            raise UserError("This model can be shown images in training, but not while it answers. Use transformers.")
        self._model = self._model or self._load()
        if self._start and "base" not in self._model.peft_config:
            self._model.load_adapter(self._start, "base", torch_device=str(self._model.device))
        if self._start:
            self._model.set_adapter("base" if self._side == "base" else "default")
        is_off = self._side == "base" and self._config.use_peft and not self._start
        with self._model.disable_adapter() if is_off else nullcontext():
            for request in (request for group in groups for request in group):
                generate_with(self._model, request, sampling, events)

    def _load(self) -> Any:
        config, trusts = self._config, self._config.trust_remote_code
        if self._side == "base" and not config.use_peft:
            options: dict[str, Any] = {"revision": config.model_revision, "trust_remote_code": trusts}
            model = load_plain(config.model_name_or_path, "auto" if torch.cuda.is_available() else "cpu", **options)
            with_tokens = max(self.stop_tokens, default=0) + 1  # a template's new ones end with its stop token
            if with_tokens > model.get_input_embeddings().num_embeddings:
                model.resize_token_embeddings(with_tokens)
            return model
        run = read_run(self._source) or {}
        if storage.is_local(self._source) and run.get("finished") and run["base_model"] == config.model_name_or_path:
            return load_result(self._source.path, trusts)[0]
        with storage.scratch_folder() as folder:
            flags: dict[str, Any] = {"model_name_or_path": config.model_name_or_path, "trust_remote_code": trusts}
            export.export(str(self._source), str(folder), is_scratch=True, **flags)
            return load_result(str(folder), trusts)[0]
