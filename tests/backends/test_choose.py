import pytest

from xlatune import SFTConfig, UserError
from xlatune.backends.choose import Machine, choose, expected_devices
from xlatune.backends.hardware import Tpu, find_tpu
from xlatune.backends.xla.runtime import environment

XLA = frozenset({"torch_xla", "libtpu"})
TORCHTPU = frozenset({"torch_tpu", "libtpu"})
KAGGLE = Machine(Tpu("v5e", 8), 0, XLA)


def config(**settings):
    return SFTConfig(model_name_or_path="m", output_dir="o", **settings)


@pytest.mark.parametrize(
    ("machine", "name", "processes", "reason"),
    [
        pytest.param(KAGGLE, "xla", 1, "8 TPU v5e", id="Kaggle TPU"),
        pytest.param(Machine(Tpu("v6e", 1), 0, XLA), "xla", 1, "1 TPU v6e", id="Colab, runtime 2026.07"),
        pytest.param(Machine(Tpu("v5e", 1), 0, TORCHTPU), "torchtpu", 1, "1 TPU v5e", id="Colab today"),
        pytest.param(Machine(Tpu("v4", 4), 1, XLA), "xla", 1, "4 TPU v4", id="TPU VM"),
        pytest.param(Machine(None, 2, frozenset()), "cuda", 2, "2 GPU", id="Kaggle T4 pair"),
        pytest.param(Machine(None, 1, XLA), "cuda", 1, "no TPU", id="torch_xla beside a GPU"),
        pytest.param(Machine(None, 0, XLA), "cpu", 1, "no TPU and no GPU", id="torch_xla alone"),
        pytest.param(Machine(None, 0, frozenset({"torch_tpu"})), "cpu", 1, "no TPU", id="torch_tpu alone"),
        pytest.param(Machine(None, 0, frozenset(), True), "cpu", 1, "driver is loaded", id="torch built for CPUs"),
    ],
)
def test_auto(machine, name, processes, reason):
    choice = choose(config(), machine)
    assert (choice.name, choice.processes) == (name, processes)
    assert reason in choice.reason


@pytest.mark.parametrize(
    ("machine", "settings", "remedy"),
    [
        (Machine(Tpu("v5e", 1), 0, TORCHTPU), {"backend": "xla"}, "comes with TorchTPU"),
        (Machine(Tpu("v6e", 4), 0, TORCHTPU), {}, "one chip, not on 4. Use the xla backend"),
        (KAGGLE, {"backend": "torchtpu"}, "torch_tpu cannot be found"),
        (KAGGLE, {"backend": "cpu", "mesh": "tensor=2"}, "are for the xla backend"),
        (Machine(Tpu("v5e", 4), 0, frozenset()), {}, r"xlatune\[tpu\]"),
        (Machine(Tpu("v5e", 4), 0, frozenset({"torch_xla"})), {}, "libtpu cannot be found"),
        (Machine(None, 0, frozenset()), {"backend": "xla"}, r"xlatune\[cpu\]"),
        (KAGGLE, {"backend": "cuda"}, "sees no GPU"),
        (KAGGLE, {"attention_kernel": "flex"}, "it has splash"),
        (KAGGLE, {"backend": "cpu", "xla_strategy": "classic"}, "no effect"),
    ],
)
def test_what_cannot_run_is_refused_and_never_falls_to_the_cpu(machine, settings, remedy):
    with pytest.raises(UserError, match=remedy):
        choose(config(**settings), machine)


def test_classic_takes_a_process_a_chip_and_drops_kaggles_single_process_address():
    assert choose(config(xla_strategy="classic"), KAGGLE).processes == 8
    variables = {"TPU_PROCESS_ADDRESSES": "local"}
    environment.prepare(KAGGLE.tpu, None, False, variables)
    assert "TPU_PROCESS_ADDRESSES" in variables
    environment.prepare(KAGGLE.tpu, None, True, variables)
    assert "TPU_PROCESS_ADDRESSES" not in variables


def test_chips_are_told_from_googles_other_devices(tmp_path):
    for number, ids in enumerate(["0x1ae0 0x0042", "0x8086 0x0063", "0x1ae0 0x0063", "0x1ae0 0x0063"]):
        assert (find_tpu(tmp_path) is None) == (number < 3)
        (tmp_path / str(number)).mkdir()
        for name, value in zip(("vendor", "device"), ids.split(), strict=True):
            (tmp_path / str(number) / name).write_text(value + "\n")
    assert find_tpu(tmp_path) == Tpu("v5e", 2)


@pytest.mark.parametrize(
    ("generation", "chips", "hosts", "devices"), [("v5e", 8, 1, 8), ("v3", 4, 1, 8), ("v6e", 4, 4, 16)]
)
def test_steps_are_counted_for_every_device_of_the_tpu(monkeypatch, generation, chips, hosts, devices):
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", ",".join(f"w-{number}" for number in range(hosts)))
    assert expected_devices(config(), Machine(Tpu(generation, chips), 0, XLA)) == devices
