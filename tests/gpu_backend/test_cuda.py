"""These need a GPU: `make gpu` runs them. `python -m benchmarks.gpu --backend cpu` rehearses them."""

import os
from functools import partial

import pytest
import torch

from gpu_backend.attention import ByExample, Flex
from tests.classification import job as labelled
from tests.distillation.conftest import distill, teacher  # noqa: F401
from tests.generation import inside
from tests.generation.test_on_device import assert_as_transformers
from tests.gpu_backend.test_codes import assert_sharded, train_watched
from tests.model.test_attention import compare_with_sdpa
from tests.rollouts import job
from tests.support import images, oracle, preferences, runs, tiny
from tests.support.children import Ranks, train_until

BACKEND = "cpu" if os.environ.get("XLATUNE_REHEARSE_CUDA") else "cuda"
ON_GPU = BACKEND == "cuda" and torch.cuda.is_available()
IS_RECENT = ON_GPU and torch.cuda.get_device_capability() >= (8, 0)
pytestmark = pytest.mark.skipif(BACKEND == "cuda" and not ON_GPU, reason="needs a GPU")


@pytest.fixture(scope="module")
def gpus():
    ranks = Ranks(min(2, torch.cuda.device_count()) if ON_GPU else 2, BACKEND)
    yield ranks
    ranks.close()


@pytest.fixture(scope="module")
def settings(settings):
    """The step's check would compile each case twice, so only its own test has it."""
    return partial(settings, check_step=False)


@pytest.mark.parametrize("dtype", ["auto", "float16"])
def test_the_steps_check_finds_no_fault(gpus, settings, dtype):
    output = gpus.train(settings(gpus.devices, use_peft=True, dtype=dtype, check_step=None if ON_GPU else True))
    assert [verdict["fault"] for verdict in runs.facts(output)["step_checks"]] == [None]


@pytest.mark.parametrize("compiled", [False, True])
def test_it_answers_as_transformers_does(gpus, tiny_model, compiled):
    given = {"model_name_or_path": tiny_model, "backend": BACKEND, "torch_compile": compiled}
    for found in gpus.call(inside.answers, given, *inside.calls()):
        assert_as_transformers(found, oracle.load(tiny_model), 1e-3)
        assert found["compiled_decoding"] == compiled


@pytest.mark.parametrize("kernel", [Flex] * IS_RECENT + [ByExample])
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (50, 2.0)])
def test_kernels_match_torch(kernel, window, softcap):
    def attend(query, key, value, segments, rule, sinks):
        return kernel(segments.cpu())(query, key, value, segments, rule, sinks)

    assert compare_with_sdpa(attend, 512, [140, 1, 200, 130], window, softcap, bool(window), BACKEND) < 1e-3


@pytest.mark.parametrize("method", runs.METHODS)
def test_the_tuned_path_matches_transformers_on_a_cpu(gpus, settings, chat_files, method):
    given = settings(gpus.devices, "few", adam_epsilon=1e-5, **runs.METHODS[method])
    output = gpus.train(given)
    runs.assert_matches_oracle(output, oracle.train(given, chat_files["few"][1]), tolerance=1e-3)
    facts = runs.facts(output)
    assert (facts["attention_kernel"], facts["compiled_layers"]) == ("flex" if IS_RECENT else "sdpa", ON_GPU)
    assert (facts["fused_optimizer"], facts["chunked_loss"], facts["recompile_limit_reached"]) == (True, True, False)


@pytest.mark.parametrize(
    ("dtype", "changes"), [("float32", {}), ("auto", {"use_peft": True, "load_in_4bit": True})], ids=["full", "qlora"]
)
def test_grpo_samples_as_it_trains(gpus, settings, tmp_path, dtype, changes):
    own = {"objective": "grpo", "reward_funcs": [f"{job.HERE}:checksum"], "max_completion_length": 12, "beta": 0.1}
    own |= {"dataset_name": tiny.write_jsonl(tmp_path / "prompts.jsonl", job.records(16)), "num_generations": 2}
    output = gpus.train(settings(gpus.devices, dtype=dtype, **own, **changes))
    assert max(runs.column(output, "sampling/sampling_logp_difference/mean")) < (1e-3 if dtype == "float32" else 0.1)
    assert runs.column(output, "kl")[0] < 1e-3 < runs.column(output, "kl")[-1]


@pytest.mark.parametrize("dtype", ["float32", "auto", "float16"])
@pytest.mark.parametrize("objective", ["classify", "reward"])
def test_a_head_gives_the_cpus_curve(gpus, cpu, settings, tmp_path, objective, dtype):
    records = labelled.records(40) if objective == "classify" else preferences.pairs(40)
    own = {"objective": objective, "dataset_name": tiny.write_jsonl(tmp_path / "data.jsonl", records)}
    own |= {"use_peft": True, "eval_fraction": 0.2, "max_steps": 5}
    found, wanted = gpus.train(settings(gpus.devices, dtype=dtype, **own)), cpu(1).train(settings(**own))
    for name in ("loss", "eval_log_loss"):
        tolerance = 2e-3 if dtype == "float32" else 0.05
        assert runs.column(found, name) == pytest.approx(runs.column(wanted, name), abs=tolerance)


@pytest.mark.parametrize("use_dora", [False, True], ids=["qlora", "qdora"])
def test_a_4bit_run_resumes_along_the_cpus_curve(gpus, cpu, settings, use_dora):
    shared = {"use_peft": True, "use_dora": use_dora, "load_in_4bit": True, "max_steps": 4}
    given = settings(gpus.devices, backend=BACKEND, **shared)
    gpus.call(train_until, given, 2)
    assert runs.column(gpus.train(given)) == pytest.approx(runs.column(cpu(1).train(settings(**shared))), abs=2e-3)


@pytest.mark.parametrize("dtype", ["auto", "float16"])
@pytest.mark.parametrize("changes", [{}, {"use_peft": True, "use_dora": True, "load_in_4bit": True}])
def test_16_bits_stay_near_the_cpus_curve(gpus, cpu, settings, dtype, changes):
    on_gpu = runs.column(gpus.train(settings(gpus.devices, dtype=dtype, max_steps=10, **changes)))
    assert on_gpu == pytest.approx(runs.column(cpu(1).train(settings(max_steps=10, **changes))), abs=0.1)


@pytest.mark.skipif(not ON_GPU or torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("dtype", ["auto", "float16", "float32"])
@pytest.mark.parametrize("compiled", [False, True])
def test_two_gpus_compute_with_the_stored_4bit_weights(gpus, cpu, settings, tmp_path, dtype, compiled):
    shared = {"model_name_or_path": tiny.model(tmp_path, num_hidden_layers=5), "use_peft": True, "load_in_4bit": True}
    given = settings(2, backend="cuda", dtype=dtype, torch_compile=compiled, **shared)
    assert_sharded(gpus.call(train_watched, given), shards=2)
    on_cpu = runs.column(cpu(1).train(settings(**shared)))
    assert runs.column(given["output_dir"]) == pytest.approx(on_cpu, abs=1e-3 if dtype == "float32" else 0.05)


@pytest.mark.parametrize("dtype", ["auto", "float32"])
@pytest.mark.parametrize(
    ("name", "changes"), [("qwen3-moe", {}), ("qwen3.5-moe", {"load_in_4bit": True}), ("gpt-oss", {}), ("lfm2", {})]
)
def test_experts_hybrids_and_sinks_give_the_cpus_curve(gpus, cpu, settings, miniature, name, changes, dtype):
    shared = {"model_name_or_path": miniature(name), "data": "long", "max_length": 272, "use_peft": True, **changes}
    on_gpu, on_cpu = gpus.train(settings(gpus.devices, dtype=dtype, **shared)), cpu(1).train(settings(**shared))
    assert runs.column(on_gpu) == pytest.approx(runs.column(on_cpu), abs=1e-3 if dtype == "float32" else 0.1)
    if name != "lfm2" and dtype == "auto" and IS_RECENT:
        assert runs.facts(on_gpu)["experts_kernel"] == "grouped_mm"


@pytest.mark.parametrize(("name", "dtype"), [("gemma3", "float32"), ("qwen3-vl", "float32"), ("qwen3-vl", "auto")])
def test_images_give_the_cpus_curve(gpus, cpu, settings, miniature, tmp_path, name, dtype):
    shared = {"model_name_or_path": miniature(name), "dataset_name": images.chats(tmp_path)[0], "use_peft": True}
    shared |= {"train_vision_tower": True, "train_projector": True}
    on_gpu, on_cpu = gpus.train(settings(gpus.devices, dtype=dtype, **shared)), cpu(1).train(settings(**shared))
    assert runs.column(on_gpu) == pytest.approx(runs.column(on_cpu), abs=1e-3 if dtype == "float32" else 0.1)


@pytest.mark.parametrize(("lmbda", "dtype"), [(0, "auto"), (0, "float32"), (0.5, "float32")])
def test_distillation_gives_the_cpus_curve(gpus, cpu, distill, lmbda, dtype):  # noqa: F811
    on_gpu, on_cpu = (
        gpus.train(distill(devices=gpus.devices, lmbda=lmbda, dtype=dtype)),
        cpu(1).train(distill(lmbda=lmbda)),
    )
    assert runs.column(on_gpu) == pytest.approx(runs.column(on_cpu), abs=1e-3 if dtype == "float32" else 0.1)
