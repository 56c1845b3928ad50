import pytest

from tests.support import images


@pytest.fixture(scope="session")
def pictured(tmp_path_factory):
    """The file and its records, which fit in one step of four sequences."""
    return images.chats(tmp_path_factory.mktemp("pictured"))


@pytest.fixture(scope="session")
def seeing(settings, miniature, pictured):
    def make(name, devices=1, **changes):
        own = {"model_name_or_path": miniature(name), "dataset_name": pictured[0], "max_steps": 1, "adam_epsilon": 1e-3}
        own |= {"max_length": 256 if "gemma4" in name else 128, "per_device_train_batch_size": 4 // devices}
        return settings(**own | changes)

    return make
