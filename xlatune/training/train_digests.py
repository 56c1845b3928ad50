"""Digests of what a run trains on."""

from xlatune.checkpoint import digests
from xlatune.checkpoint.digests import Form, TrainedOn
from xlatune.config import RunConfig
from xlatune.data import holdout
from xlatune.data.build import Data
from xlatune.data.types import Reading
from xlatune.training.setup import Setup
from xlatune.utils import storage


def form_of(config: RunConfig, reading: Reading, length: int) -> Form:
    """`length` is that of a sequence."""
    settings = {"system_prompt": config.system_prompt, "use_chat_template": config.use_chat_template}
    date = reading.date and reading.date.isoformat()
    return settings | {"max_length": length // config.group_size, "date": date, "rules": reading.rules.name}


def of_data(data: Data, config: RunConfig) -> TrainedOn:
    form = form_of(config, data.reading, data.train.length) | {"system_prompt": data.prompting.system_prompt}
    return TrainedOn(holdout.digests(data.train.examples), [form])


def of_run(setup: Setup, earlier: TrainedOn | None) -> TrainedOn:
    """With those of its earlier attempts, and of the runs that made its base model and its given adapter."""
    names = setup.files.lasting_name, setup.config.adapter_name_or_path, setup.inputs.follows
    inherited = (digests.of_model(storage.locate(name)) for name in names if name)
    return TrainedOn.joined([of_data(setup.data, setup.config), earlier, *inherited])
