"""`xlatune plan`, through the command and with the real compilers."""

import json
import re
from pathlib import Path

import pytest

from tests.backends.xla import inside
from tests.support import any_model, tiny
from tests.support.children import QUICK_COMPILER, Child
from tests.support.commands import Command
from tests.support.compiler import needs_libtpu
from tests.support.partition import partitioned
from xlatune import UserError
from xlatune.plan import costs, hlo, roofline
from xlatune.plan.target import Target
from xlatune.plan.text import as_text

LLAMA_8B = {"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
LLAMA_8B |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}


def plan(**settings):
    command = Command(settings | {"json": True}, ("xlatune", "plan"))
    assert command.finish(600) == 0, command.output
    return json.loads(command.output.splitlines()[-1])


@needs_libtpu
def test_a_config_alone_compiles_for_a_v5e_8_with_the_kernel_in_a_loop(tmp_path):
    tiny.model(tmp_path, head_dim=64, num_hidden_layers=3)
    for path in tmp_path.iterdir():
        if path.name != "config.json":
            path.unlink()
    given = {"model_name_or_path": tmp_path, "tpu": "v5e-8", "max_length": 256, "per_device_train_batch_size": 1}
    given |= {"use_peft": True, "lora_dropout": 0.1, "gradient_checkpointing": "mlp", "mesh": "fsdp=8"}
    found = plan(**given)

    assert (found["fits"], found["estimate"]["fits"], found["from_cache"]) == (True, True, False)
    assert 0 < found["peak_hbm_gib"] < 0.1
    assert found["kernel_calls"] == 3 * 3  # a layer's forward kernel, not run again, and two for its backward pass
    assert found["cycles"] > found["floor_cycles"] > 0
    assert found["collective_gib"]["all-gather"] > 0
    frozen, adapter = 3 * 128 * (2 * 256 + 2 * 128 + 3 * 256) + 384 * 128, 3 * 16 * 2432
    again, rotating = 3 * 2 * 256 * 128, 3 * 384 * 64
    assert found["flops"] == pytest.approx(256 * (4 * frozen + 6 * adapter + 2 * again + 4 * rotating), rel=0.08)
    text = Path(found["compiler_files"][0], "compiled.txt").read_text()
    assert re.findall(r"\[(?:3,)?8,(?:\d+,)?256,\d+\]", text) == []  # all 8 rows on one chip
    assert "rng" not in {step.operation[:3] for step, _, _ in hlo.walk(text)}
    assert "Estimate, not a measurement" in as_text(found)
    assert plan(**given) == found | {"from_cache": True}


@needs_libtpu
def test_4_bit_weights_expand_with_nothing_wider_written_on_the_way(tmp_path):
    tiny.model(tmp_path, num_hidden_layers=1, intermediate_size=1536)
    given = {"use_peft": True, "load_in_4bit": True, "attention_kernel": "plain", "per_device_train_batch_size": 1}
    found = plan(model_name_or_path=tmp_path, tpu="v5e-1", max_length=128, **given)
    text = Path(found["compiler_files"][0], "compiled.txt").read_text()
    written = " ".join(step.shape for step, _, _ in hlo.walk(text) if step.cycles)
    assert set(re.findall(r"(\w+)\[2,(?:2,32|32|64),1536\]", written)) == {"bf16"}  # two blocks for each output


@needs_libtpu
def test_the_module_is_the_one_in_xlas_dump_of_a_real_step(settings, tmp_path):
    given = settings(4, use_peft=True, dtype="bfloat16", attention_kernel="plain", max_steps=1)
    given |= {"gradient_checkpointing": True, "mesh": "fsdp=4"}
    child = Child(
        4, XLA_FLAGS=f"{QUICK_COMPILER} --xla_dump_to={tmp_path} --xla_dump_hlo_as_proto --xla_dump_hlo_as_text"
    )
    child.train(given)
    plan(**given, tpu="v5e-4", save_hlo=tmp_path / "planned.txt")

    (dumped,) = tmp_path.glob("*.before_optimizations.txt")
    donated = [int(number) for number in re.findall(r"\((\d+), \{\}\)", dumped.read_text().partition("\n")[0])]
    assert len(donated) == 14 * 3 + 1  # the adapter's stacks, their two moments, and the not-finite flag
    real = child.call(inside.as_planned, dumped.with_suffix(".hlo.pb"), donated)
    child.close()

    def bare(text):
        return re.sub(r"^HloModule \S+|, metadata=\{.*?\}$", "", text, flags=re.M).splitlines()

    assert bare((tmp_path / "planned.txt").read_text()) == bare(real)


@needs_libtpu
def test_a_v3_compiles_the_kernel_for_windows_and_heads_that_fill_no_tile(tmp_path):
    tiny.model(tmp_path, "mistral", head_dim=96, sliding_window=200)
    found = plan(model_name_or_path=tmp_path, tpu="v3-8", use_peft=True, max_length=512, per_device_train_batch_size=1)
    assert (found["fits"], found["kernel_calls"]) == (True, 2 * 3)


def test_the_cpus_compiler_gives_memory_work_and_time(tmp_path):
    config = LLAMA_8B | {"num_hidden_layers": 3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = "--tpu v5e-8 --mesh fsdp=8 --use_peft --max_length 1024 --per_device_train_batch_size 1 --auto_fit false"
    flags += " --gradient_checkpointing false --max_steps 100 --eval_fraction 0.1 --json"
    found, _ = partitioned(["plan", "--model_name_or_path", str(tmp_path), *flags.split()])
    layers, head = 3 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336), 128256 * 4096
    assert (found["compiler"], found["fits"], found["evaluation"]["fits"], found["kernel_calls"]) == (
        "cpu",
        True,
        True,
        9,
    )
    assert (layers + 2 * head) * 2 / 8 < found["evaluation"]["peak_hbm_gib"] * 2**30 < found["peak_hbm_gib"] * 2**30
    assert found["flops"] == pytest.approx(4 * 1024 * (layers + head), rel=0.05)
    assert 2 * layers * 2 * 7 / 8 < found["collective_gib"]["all-gather"] * 2**30 < 2 * (layers + head) * 2
    time = found["roofline"]
    limits, (low, high) = time["seconds_by_limit"], time["step_seconds"]
    assert limits["links"] == pytest.approx(sum(found["collective_gib"].values()) * 2**30 / 9e10)
    assert limits["matmuls"] == pytest.approx((found["flops"] + found["kernel_flops"]) / 197e12, rel=0.05)
    assert (low, high) == pytest.approx((max(limits.values()), sum(limits.values())))
    assert time["run_hours"] == pytest.approx([low / 36, high / 36])
    assert time["largest"]["matmuls of gate_proj, up_proj, down_proj"] == pytest.approx(
        4 * 1024 * 3 * 3 * 4096 * 14336 / 197e12
    )
    assert all(
        words in as_text(found) for words in ("for the CPU", "10% below to 28% above", "Estimate, not a measurement")
    )


FUSED = """HloModule m

ENTRY %main (a: bf16[1000,1000]) -> bf16[1000] {
  %a = bf16[1000,1000]{1,0} parameter(0)
  %wide = f32[1000,1000]{1,0} convert(%a)
  %square = f32[1000,1000]{1,0} multiply(%wide, %wide)
  ROOT %sum = f32[1000]{0} reduce(%square), dimensions={1}
}
"""


def test_elementwise_work_costs_only_the_arrays_that_it_reads():
    (seconds,) = roofline.seconds_of(FUSED, Target.named("v5e-1"), {}).values()
    assert seconds == pytest.approx((2_000_000 + 4000) / 8.1e11)


@pytest.mark.slow
def test_what_does_not_fit_is_told_what_would(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    found = plan(model_name_or_path=tmp_path, tpu="v5e-1", use_peft=True, max_length=2048, compile=False)
    assert (found["fits"], found["compiled"]) == (False, False)
    assert found["would_fit"] == ["--use_peft true --load_in_4bit true", "--tpu v5e-4"]
    assert found["hbm_gib_by_use"]["frozen_weights"] == found["download_gib"] == 8_030_261_248 * 2 / 2**30
    assert found["checkpoint_gib"] == 41_943_040 * 12 / 2**30
    assert "does not fit on v5e-1" in as_text(found)


@pytest.mark.parametrize(
    ("name", "devices", "hosts", "topology"),
    [
        ("v5e-1", 1, 1, "v5e:1x1"),
        ("v5litepod-8", 8, 1, "v5e:2x4"),
        ("V6E-32", 32, 8, "v6e:4x8"),
        ("v4-8", 4, 1, "v4:2x2x1"),
        ("v5p-32", 16, 4, "v5p:2x2x4"),
        ("v3-8", 8, 1, "v3:2x2"),
    ],
)
def test_a_name_gives_the_slice(name, devices, hosts, topology):
    target = Target.named(name)
    assert (target.devices, target.hosts, target.topology) == (devices, hosts, topology)


def test_an_unknown_tpu_is_refused():
    with pytest.raises(UserError, match="no TPU v5-8. Did you mean v5[ep]-8"):
        Target.named("v5-8")


MODULE = """HloModule m

%gathering (a: bf16[2,8]) -> bf16[8,8] {
  %a = bf16[2,8]{1,0} parameter(0)
  ROOT %g = bf16[8,8]{1,0} all-gather(%a), channel_id=1, replica_groups={{0,1,2,3}}, dimensions={0}
}

%body (p: s32[]) -> s32[] {
  %w = bf16[8,4]{1,0} parameter(0)
  %start = bf16[8,8]{1,0} fusion(%w), calls=%gathering, backend_config={"estimated_cycles":"10"}
  %done = bf16[8,8]{1,0} fusion(%w), calls=%gathering, backend_config={"estimated_cycles":"5"}
  %c = bf16[16,4]{1,0} convolution(%x, %w), dim_labels=bf_io->bf
  ROOT %k = f32[1]{0} custom-call(%c), custom_call_target="tpu_custom_call"
}

%until (p: s32[]) -> pred[] {
  %limit = s32[] constant(7)
  ROOT %less = pred[] compare(%p, %limit), direction=LT
}

ENTRY %main (p: s32[]) -> s32[] {
  %sum = f32[100]{0} all-reduce(%p), channel_id=2, replica_groups=[2,4]<=[8], backend_config={"estimated_cycles":"1000"}
  ROOT %loop = s32[] while(%p), condition=%until, body=%body
}
"""


def test_a_loop_counts_for_each_iteration_and_a_collective_once_however_it_is_fused():
    collectives = {"all-gather": 7 * 128 * 3 // 4, "all-reduce": 2 * 400 * 3 // 4}
    assert costs.read(MODULE) == (1000 + 7 * 15, 7 * 2 * 16 * 4 * 8, 7, collectives)


ANSWERING = "--use_peft --max_length 128 --per_device_train_batch_size 1 --sample_prompts Hello --json"


@pytest.mark.slow
def test_for_one_more_token_the_weights_stay_where_they_are(tmp_path):
    """Through the CPU's partitioner. The base is made too large to be held whole."""
    tiny.model(tmp_path, hidden_size=1024, intermediate_size=2048, num_attention_heads=8, vocab_size=2048)
    words = f"plan --model_name_or_path {tmp_path} --tpu v5e-8 --auto_fit false --sample_max_tokens 955 {ANSWERING}"
    report, text = partitioned([*words.split(), "--sample_prompts", *["Hello"] * 256], graph=-1)
    own = report["generation"]
    assert not report["whole_base"] and own["cache_gib"] == 32 * 2 * 2 * 2 * 1024 * 128 * 2 / 2**30
    # A layer's two sums over 8 chips, of 256 tokens in bf16, and as much again for the embedding and all else.
    assert own["received_mib_per_token"] == sum(costs.read(text).collectives.values()) / 16 / 2**20
    assert own["received_mib_per_token"] < 2 * 2 * 2 * 256 * 1024 * 2 * 2 * 7 / 8 / 2**20
    assert own["peak_hbm_gib"] < 1.9 * own["cache_gib"]  # so no graph copies the cache


@needs_libtpu
@pytest.mark.parametrize("flags", [{"tpu": "v5e-8"}, {"tpu": "v5e-1", "load_in_4bit": True}])
def test_generation_compiles_for_a_tpu(tiny_model, flags):
    found = plan(model_name_or_path=tiny_model, max_length=128, use_peft=True, sample_prompts="Hello", **flags)
    assert found["generation"]["fits"] and "Beside the training state they peak" in as_text(found)


@needs_libtpu
def test_sparse_attention_compiles_for_a_tpu(tmp_path):
    """Its indexer takes a running maximum of int64, which the CPU's compiler accepts in torch_xla's form."""
    model = any_model.model(tmp_path, "deepseek_v32", index_topk=128)
    assert plan(model_name_or_path=model, tpu="v5e-1", max_length=128, use_peft=True)["fits"]


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_with_no_tpu_named_it_estimates_for_this_machine(tiny_model, backend):
    found = plan(model_name_or_path=tiny_model, backend=backend, num_devices=2, use_peft=True)
    assert (found["tpu"], found["fits"], "cycles" in found) == ("2 × CPU", True, False)
