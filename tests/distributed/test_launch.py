"""Real processes on loopback: started by xlatune, by torchrun and as srun starts them."""

import pickle
import time

import psutil
import pytest
from datasets import Dataset
from peft import LoraConfig, get_peft_model

import xlatune
from tests.support import oracle, runs
from tests.support.commands import Command
from tests.support.servers import free_port
from xlatune.distributed.rank import launcher_variables

# Makes the second process raise in its second step. Python imports this file by itself.
SABOTAGE = """
import os, sys
is_second_worker = "xlatune.distributed.worker" in sys.orig_argv and sys.orig_argv[-2] == "1"
if os.environ.get("SLURM_PROCID") == "1" or is_second_worker:
    from xlatune.training.schedule import Schedule
    Schedule.learning_rate = lambda self, step: 1e-3 if step < 2 else 1 / 0
"""


@pytest.fixture(scope="module")
def curve(cpu, settings):
    return runs.column(cpu(1).train(settings()))


def srun(settings, **variables):
    """Two nodes with one task each."""
    shared = {
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_LOCALID": "0",
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "MASTER_PORT": str(free_port()),
    }
    return [Command(settings, SLURM_PROCID=str(index), **shared, **variables) for index in range(2)]


def test_a_notebook_starts_workers_with_its_own_data_and_sees_their_output(settings, chat_files, curve, capsys):
    config = xlatune.SFTConfig(**settings(2, backend="cpu", num_devices=2, dataset_name=None))
    before = set(psutil.Process().children())
    result = xlatune.train(config, Dataset.from_list(chat_files["many"][1]))
    assert [line["loss"] for line in result.log_history] == pytest.approx(curve, abs=1e-4)
    assert capsys.readouterr().err.count("step 3/3") == 1
    assert runs.facts(config.output_dir)["num_devices"] == 2
    assert set(psutil.Process().children()) <= before


def train_adapter(config, pickled_model):
    xlatune.train(config, adapter=pickle.loads(pickled_model))


@pytest.mark.parametrize("made_by", ["get_peft_model", "add_adapter"])
def test_an_adapter_made_by_the_user_trains_and_saves_under_fsdp(cpu, settings, chat_files, tiny_model, made_by):
    """Elsewhere: one rank alone enters a collective to save it, and hangs for half an hour."""
    model, lora = (
        oracle.load(tiny_model),
        LoraConfig(r=4, target_modules=["v_proj", "up_proj"], init_lora_weights=False),
    )
    model = get_peft_model(model, lora) if made_by == "get_peft_model" else (model.add_adapter(lora), model)[1]
    path, held_out = chat_files["held_out"]
    config = xlatune.SFTConfig(**settings(2, backend="cpu", eval_dataset_name=path, eval_on_start=True, save_steps=1))
    cpu(2).call(train_adapter, config, pickle.dumps(model))
    before, after = runs.column(config.output_dir, "eval_loss")
    assert before == pytest.approx(
        oracle.mean_loss(model, list(oracle.labelled(tiny_model, held_out))).item(), abs=1e-4
    )
    assert after == pytest.approx(oracle.saved_loss(config.output_dir, tiny_model, held_out), abs=1e-4)
    assert after < before
    assert runs.pieces(config.output_dir, "lora_") == {2}


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate", "srun"])
@pytest.mark.slow(but=["srun"])
def test_other_launchers_give_the_same_curve(settings, curve, launcher):
    given, port = settings(2), str(free_port())
    if launcher == "srun":
        commands = srun(given)
    elif launcher == "torchrun":  # as on two nodes
        words = ["torch.distributed.run", "--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
        commands = [Command(given, [*words, f"--node_rank={node}", "-m", "xlatune.sft"]) for node in range(2)]
    else:  # --use_fsdp sets the variables on which accelerate's own plugin is built
        words = ["accelerate.commands.launch", "--use_fsdp", "--num_processes=2", "--main_process_ip=127.0.0.1"]
        commands = [Command(given, [*words, f"--main_process_port={port}", "-m", "xlatune.sft"])]
    assert [command.finish() for command in commands] == [0] * len(commands), commands[0].output
    assert runs.column(given["output_dir"]) == pytest.approx(curve, abs=1e-4)
    assert runs.facts(given["output_dir"])["mesh"] == {"data": 1, "fsdp": 2}


@pytest.mark.parametrize("launcher", ["xlatune", "srun"])
@pytest.mark.parametrize("fault", ["raises", "is killed"])
@pytest.mark.slow(but=["raises-srun", "is killed-srun"])
def test_when_one_process_fails_all_end_and_each_host_shows_the_cause(settings, tmp_path, launcher, fault):
    """Elsewhere: the kernel kills one rank with signal 9 and no explanation, and the others wait."""
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE if fault == "raises" else "")
    given, variables = settings(2, max_steps=10**6), {"PYTHONPATH": str(tmp_path)}
    commands = srun(given, **variables) if launcher == "srun" else [Command(given | {"num_devices": 2}, **variables)]
    commands[0].wait_for("step 1/")
    family = [member for command in commands for member in command.family()]
    if fault == "is killed":
        family[-1].kill()
    assert all(command.finish(timeout=60) != 0 for command in commands)
    assert psutil.wait_procs(family, timeout=5)[1] == []
    output = "".join(command.output for command in commands)
    living = len(commands) if fault == "raises" else 1
    assert output.count("ZeroDivisionError" if fault == "raises" else "ran out of memory") == living, output
    assert output.count("Traceback") == (fault == "raises"), output


@pytest.mark.slow
def test_workers_do_not_outlive_a_killed_supervisor(settings):
    command = Command(settings(2, max_steps=10**6, num_devices=2))
    command.wait_for("step 1/")
    workers = command.family()[1:]
    command.process.kill()
    command.finish()
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline and any(map(is_alive, workers)):
        time.sleep(0.1)
    assert len(workers) == 2
    assert not any(map(is_alive, workers))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_slurm_is_read_as_it_writes_its_variables():
    step = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_JOB_ID": "123456"}
    step |= {"SLURM_STEP_NODELIST": "gpu[03-04,09],other", "SLURM_STEP_TASKS_PER_NODE": "4(x2)"}
    assert list(launcher_variables(step).values()) == ["5", "8", "1", "4", "gpu03", "23456"]
    assert launcher_variables({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}) is None  # the batch script itself
