import fnmatch
import functools
import gc
import itertools
import os

os.environ.update(TPU_SKIP_MDS_QUERY="1", PJRT_DEVICE="CPU", JAX_PLATFORMS="cpu", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(OMP_NUM_THREADS="1")  # pytest runs a worker a core
os.environ.pop("USE_TORCH_XLA", None)

import pytest

pytest.register_assert_rewrite("tests.support")


def pytest_addoption(parser):
    parser.addoption(
        "--tier", choices=["quick", "slow"], help="Without the slow cases that are not named, or only those."
    )


def _is_slow(item):
    if not (marker := item.get_closest_marker("slow")) or item.nodeid in item.config.args:
        return False
    return not any(fnmatch.fnmatchcase(item.callspec.id, case) for case in marker.kwargs.get("but", ()))


def pytest_collection_modifyitems(config, items):
    if tier := config.getoption("tier"):
        config.hook.pytest_deselected(items=[item for item in items if _is_slow(item) != (tier == "slow")])
        items[:] = [item for item in items if _is_slow(item) == (tier == "slow")]


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["XLATUNE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def _frozen_heap():
    """A run ends with a collection. Over all that has been imported, it would take longer than a tiny run."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """A run in this process sets it. Child processes must start without it, as a user's do."""
    os.environ.pop("USE_TORCH_XLA", None)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support import tiny

    return tiny.model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def miniature(tmp_path_factory):
    """miniature(name) is the folder of a tiny model as published. Tests share it, so copy it to change it."""
    from tests.support import miniatures

    return functools.cache(lambda name: miniatures.make(name, tmp_path_factory.mktemp("miniature") / name))


@pytest.fixture(scope="session")
def chat_files(tmp_path_factory):
    """name -> (path, records). `few` fits in one step of 8 rows, and `many` makes an epoch of 5. `long` is tokens."""
    from tests.support import tiny

    folder = tmp_path_factory.mktemp("chats")
    sets = {"few": tiny.chats(19, seed=1), "many": tiny.chats(110, seed=2)}
    sets["held_out"] = tiny.asked_anew(tiny.chats(29, seed=3))
    # In four sequences of 272, these begin and end inside chunks of 64 and of 128, and at their edges.
    sets["long"] = tiny.tokenised([200, 128, 140, 3, 64, 77, 131, 90, 2, 45, 19])
    return {name: (tiny.write_jsonl(folder / f"{name}.jsonl", records), records) for name, records in sets.items()}


@pytest.fixture(scope="session")
def settings(tiny_model, chat_files, tmp_path_factory):
    """Makes the settings of a small run with a global batch of 8 rows on `devices`, in a new folder."""
    folder, numbers = tmp_path_factory.mktemp("runs"), itertools.count()

    def make(devices=1, data="many", **changes):
        return {
            "model_name_or_path": tiny_model,
            "dataset_name": chat_files[data][0],
            "output_dir": str(folder / str(next(numbers))),
            "max_length": 128,
            "per_device_train_batch_size": 8 // devices // changes.get("gradient_accumulation_steps", 1),
            "learning_rate": 1e-3,
            "max_steps": 3,
            "logging_steps": 1,
            "dtype": "float32",
        } | changes

    return make


def _shared(make):
    made = {}
    yield lambda devices: made.get(devices) or made.setdefault(devices, make(devices))
    for processes in made.values():
        processes.close()


@pytest.fixture(scope="session")
def xla():
    """xla(n) is a shared child process with n virtual devices."""
    from tests.support.children import Child

    yield from _shared(Child)


@pytest.fixture
def new_xla():
    """The same for one test, which counts compilations: a shared process may have compiled its graph already."""
    from tests.support.children import Child

    yield from _shared(Child)


@pytest.fixture(scope="session")
def classic():
    """A shared child process in which SPMD is never switched on."""
    from tests.support.children import Child

    child = Child(1)
    yield child
    child.close()


@pytest.fixture(scope="session")
def cpu():
    """cpu(n) are n shared processes in a gloo group."""
    from tests.support.children import Ranks, ThisProcess

    yield from _shared(lambda devices: Ranks(devices) if devices > 1 else ThisProcess())
