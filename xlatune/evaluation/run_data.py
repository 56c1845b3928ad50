"""Read data as a saved run did, and tell by its fingerprints whether that is the run's own."""

from collections.abc import Mapping
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from functools import cached_property
from typing import Any

from upath import UPath

from xlatune.checkpoint import migrations
from xlatune.config import RunConfig, SFTConfig
from xlatune.data.build import Data, DataRequest
from xlatune.data.examples import Examples
from xlatune.data.packing import PackedSequences
from xlatune.data.types import Reading
from xlatune.errors import UserError
from xlatune.evaluation.base_and_tuned import Pair
from xlatune.evaluation.settings import config_of
from xlatune.model.checks.capabilities import limits_of
from xlatune.objectives.collator_mask import Labels
from xlatune.training.setup import objective_of
from xlatune.utils.console import speaking


class RunData:
    """The run is the pair's, or one that it started from."""

    def __init__(self, pair: Pair, source: UPath, facts: Mapping[str, Any], dataset_name: Any = None) -> None:
        """`dataset_name` is where the user says that its training data is now."""
        self._pair, self.source, self.facts, self._dataset_name = pair, source, facts, dataset_name
        self._readings, self.labels = migrations.readings_of(facts), Labels.read(facts)
        self.reading = self._readings[0]

    def _request(self, config: RunConfig, reading: Reading) -> DataRequest:
        pair, facts, limits = self._pair, self.facts, limits_of(self._pair.files)
        vocabulary = max(limits.vocabulary, len(pair.tokenizer))
        context = getattr(pair.files.config().get_text_config(), "max_position_embeddings", None)
        limits = replace(limits, vocabulary=vocabulary, stop_tokens=(*pair.stop_tokens,), context=context)
        limits = replace(limits, why_unpacked=limits.why_unpacked or facts.get("path", {}).get("why_unpacked"))
        # Only a stream's extent follows from the global batch.
        config = replace(config, per_device_train_batch_size=facts["global_batch"], gradient_accumulation_steps=1)
        reading = replace(reading, system_prompt=None)  # the settings have the one in force, and a flag may unset it
        request = DataRequest(config, pair.tokenizer, limits, 1, reading=reading)
        return self.labels.applied_to(request) if self.labels and isinstance(config, SFTConfig) else request

    def evaluation(self, config: RunConfig, reading: Reading) -> PackedSequences:
        if config.eval_dataset_name:
            return objective_of(config).read_evaluation(self._request(config, reading))
        data = _read(self._request(replace(config, eval_on_start=True), reading)).eval
        assert data
        return data

    def again(self, config: RunConfig, reading: Reading) -> Examples:
        """Every example of the sources that `evaluation` takes its own from, with nothing said."""

        def read() -> Examples:
            speaking.set(False)
            if config.eval_fraction:
                return _read(self._request(replace(config, eval_fraction=None), reading)).as_read
            return self.evaluation(config, reading).examples

        return copy_context().run(read)

    def is_held_out_set(self, data: PackedSequences, config: RunConfig) -> bool:
        """Whether `data`, which `config` gave, is what the run evaluated on."""
        wanted = self.facts["fingerprints"]["eval_data"]

        def was_so() -> bool:
            speaking.set(False)
            with suppress(UserError):
                return any(self.evaluation(config, one).fingerprint == wanted for one in self._readings[1:])
            return False

        return data.fingerprint == wanted or copy_context().run(was_so)

    @cached_property
    def training(self) -> tuple[Data, RunConfig] | None:
        """None if no data is found that gives the run's fingerprints. Data that the user named must give them."""
        return copy_context().run(self._training)

    def _training(self) -> tuple[Data, RunConfig] | None:
        speaking.set(False)
        prints, problem = self.facts["fingerprints"], None
        changes = {"model_name_or_path": self._pair.files.name, "eval_dataset_name": None}
        changes |= {"dataset_name": self._dataset_name} if self._dataset_name else {}
        configs = [config_of(str(self.source), self.facts, changes, moved) for moved in (False, True)]
        for config in configs[: 1 + (configs[0].dataset_name != configs[1].dataset_name)]:
            for reading in self._readings if config.dataset_name else ():
                try:
                    data = _read(self._request(config, reading))
                except UserError as error:
                    problem = problem or error
                    continue
                if [stage.fingerprint for stage in data.train.stages] == [prints["data"], *prints.get("stream", ())]:
                    return data, config
        if self._dataset_name:
            raise problem or UserError(
                f"{self._dataset_name} is not the data that this run was trained on. Give that as --dataset_name. "
                "To evaluate on other data, give it as --eval_dataset_name."
            )
        return None


def _read(request: DataRequest) -> Data:
    return migrations.read_data(request, objective_of(request.config).read)[0]
