"""The model as it is on the devices at this moment, for a hook or a command to ask."""

from collections.abc import Sequence
from functools import cached_property

from xlatune.backends.contract import Backend
from xlatune.checkpoint.model_files import stop_tokens
from xlatune.errors import UserError
from xlatune.generation.on_device import DeviceGenerator
from xlatune.generation.sampling import Sampling
from xlatune.model.cache_probe import Caching, caching_of
from xlatune.training.scoring import Prediction, predictions_of
from xlatune.training.setup import Setup

_USUAL_PROMPT = 512  # tokens. A hook's later prompts may be longer than its first, and should compile nothing


class LiveModel:
    """Every process must call it alike, and each gets the whole result."""

    def __init__(self, backend: Backend, setup: Setup) -> None:
        self.backend, self.setup, self.tokenizer = backend, setup, setup.data.tokenizer

    @cached_property
    def caching(self) -> Caching:
        return caching_of(self.setup.files)

    @cached_property
    def stop_tokens(self) -> list[int]:
        """Those that the result is saved with."""
        published = self.setup.files.generation_config(self.setup.blueprint.base.config).eos_token_id
        return stop_tokens(self.setup.data.end_tokens, published, self.tokenizer)

    def generator(self, longest_prompt: int = 1) -> DeviceGenerator:
        if self.caching.why_not:
            raise UserError(f"This model cannot generate on the training device, as {self.caching.why_not}.")
        return DeviceGenerator(self.backend, self.caching, self.stop_tokens, longest_prompt)

    @cached_property
    def _generator(self) -> DeviceGenerator:
        return self.generator(min(self.backend.config.max_length, _USUAL_PROMPT))

    def generate(self, prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[list[int]]:
        """Each prompt's new tokens, with the stop token if one came."""
        return self._generator.generate(prompts, sampling)

    def predictions(self) -> list[Prediction]:
        """For each evaluation example, in the order of `setup.data.eval.examples`."""
        assert self.setup.data.eval
        return predictions_of(self.backend, self.setup.data.eval)
