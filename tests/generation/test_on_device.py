"""Generation on each backend, against transformers' own `generate` and logits."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch

from gpu_backend.backend import FsdpBackend
from tests.generation import inside
from tests.generation.inside import NEW, Call, calls
from tests.model.test_published_families import as_trained
from tests.support import miniatures, oracle, tiny
from xlatune import UserError
from xlatune.generation.sampling import Sampling
from xlatune.model.checks.kv_cache import caching_of
from xlatune.model.loading.files import files_of

CPU = {"backend": "cpu"}
ON_XLA = {
    "qwen3-moe": {"mesh": "fsdp=2,expert=2", "experts_kernel": "megablox"},
    "qwen3.5": {"mesh": "fsdp=2,context=2"},
    "qwen3.5-moe": {"mesh": "expert=4"},
    "qwen3": {"mesh": "data=2,tensor=2"},
}


def log_probs_of(model, prompt, answer):
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return logits.float().log_softmax(-1).gather(1, torch.tensor(answer)[:, None])[:, 0].tolist()


def assert_as_transformers(found, model, tolerance=1e-4):
    greedy, drawn = calls()
    assert found["answers"][0] == oracle.greedy(model, greedy.prompts, NEW, greedy.sampling.stop_tokens)
    for call, answers, logs in zip((greedy, drawn), found["answers"], found["log_probs"], strict=False):
        for prompt, answer, own in zip(call.prompts, answers, logs, strict=True):
            wanted = log_probs_of(model, prompt, answer)
            assert all(abs(ours - theirs) < tolerance for ours, theirs in zip(own, wanted, strict=True) if ours)
    assert len({len(answer) for answer in found["answers"][1]}) > 2
    assert any(None in own and own[-1] for own in found["log_probs"][1])


@pytest.mark.slow(but=["llama3.2", "qwen3.5-moe"])
@pytest.mark.parametrize("name", miniatures.FAMILIES)
def test_a_miniature_answers_as_in_transformers(xla, miniature, name):
    given = {"model_name_or_path": miniature(name)}
    on_xla = xla(4).submit(inside.answers, xla(4).settings(given | ON_XLA.get(name, {})), *calls())
    model = as_trained(miniature(name), name)
    assert_as_transformers(on_cpu := inside.answers(given | CPU, *calls(), rows=5), model)
    assert_as_transformers(found := on_xla.result(), model)
    assert found["answers"] == on_cpu["answers"]
    assert [name.split()[0] for name in found["graphs"]] == ["cache", "prompt", "decode", "copy", "decode"]
    assert found["after_each"][-1] <= 5 and not found["cpu_fallbacks"]  # an earlier model may have had an equal graph


@pytest.mark.slow
def test_every_other_way_to_hold_the_model_answers_alike(xla, classic, cpu, tiny_model):
    given, model = {"model_name_or_path": tiny_model, "use_peft": True, "use_dora": True}, oracle.load(tiny_model)
    wrapped = xla(4).submit(inside.answers, xla(4).settings(given | {"xla_strategy": "fsdpv2"}), *calls())
    for found in cpu(2).call(inside.answers, given | CPU, *calls()):
        assert_as_transformers(found, model)
    assert_as_transformers(wrapped.result(), model)
    assert wrapped.result()["after_each"][-1] <= 6
    assert_as_transformers(
        classic.call(inside.answers, classic.settings(given | {"xla_strategy": "classic"}), *calls()), model
    )


@pytest.mark.slow
def test_4_bit_weights_answer_as_in_bitsandbytes(xla, tiny_model):
    from transformers import BitsAndBytesConfig

    given = {"model_name_or_path": tiny_model, "use_peft": True, "load_in_4bit": True}
    on_xla = xla(4).submit(inside.answers, xla(4).settings(given), *calls())
    rounding = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    model = oracle.load(tiny_model, quantization_config=rounding, device_map="cpu").dequantize().float()
    for found in (inside.answers(given | CPU, *calls()), on_xla.result()):
        assert_as_transformers(found, model)


def test_compiled_layers_answer_alike_from_a_few_programs(miniature):
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    given = CPU | {"model_name_or_path": miniature("llama3.2"), "torch_compile": True}
    with patch.object(FsdpBackend, "_choose_fast_paths", _compiling), patch.object(torch, "compile", _traced_only):
        before = counters["stats"]["unique_graphs"]
        assert_as_transformers(inside.answers(given, *calls()), oracle.load(miniature("llama3.2")))
    assert 1 <= counters["stats"]["unique_graphs"] - before <= 4  # a length of the cache each, for all layers


_choose, _traced_only = FsdpBackend._choose_fast_paths, partial(torch.compile, backend="eager", fullgraph=True)


def _compiling(backend, job):
    """Without the check of a training layer, which has a test of its own."""
    _choose(backend, replace(job, config=replace(job.config, torch_compile=False)))
    backend._compiled = True


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "qwen3.5-moe"])
def test_inductors_layers_answer_alike(miniature, name, capsys):
    found = inside.answers(CPU | {"model_name_or_path": miniature(name), "torch_compile": True}, *calls())
    assert_as_transformers(found, as_trained(miniature(name), name))
    assert found["compiled_decoding"] and "warning" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "gpt-oss", "glm4.7-flash"])
def test_the_kernel_for_a_cache_answers_alike(xla, miniature, name):
    given = {"model_name_or_path": miniature(name), "attention_kernel": "splash"}
    found, uses = xla(4).call(inside.with_uses_of_the_kernel, xla(4).settings(given), *calls())
    assert_as_transformers(found, as_trained(miniature(name), name))
    assert uses >= 3  # in its check, and in both programs that decode


@pytest.mark.slow
@pytest.mark.parametrize("rounded", [False, True])
def test_several_processes_gather_the_weights_once_where_they_fit(cpu, tiny_model, rounded):
    given = CPU | {"model_name_or_path": tiny_model, "use_peft": True, "load_in_4bit": rounded}
    short, long = (Call(inside.prompts((4, 9, 30)), Sampling(count, (), 1.0)) for count in (2, 9))
    (few, _), (_, many), (tight, _) = (
        cpu(2).call(inside.with_gathers, own, call)
        for own, call in ((given, short), (given, long), (given | {"device_memory_gib": 1e-4}, long))
    )
    assert few["gathers"] == many["gathers"] > 0 and tight["gathers"] > 2 * 9
    assert many["answers"] == tight["answers"] == inside.answers(given, long)["answers"]


def test_a_draw_follows_from_seed_prompt_sample_and_step_and_not_from_order_or_batch(tiny_model):
    prompts, given = inside.prompts((4, 9, 4, 30, 2)), {"model_name_or_path": tiny_model} | CPU
    drawn = Sampling(20, (), 2.0, seed=1)
    twice, backwards, *others = inside.answers(
        given,
        Call(prompts * 2, drawn),
        Call(prompts[::-1], drawn),
        Call(prompts, replace(drawn, seed=2)),
        Call(prompts, drawn, step=1),
    )["answers"]
    assert twice[:5] == backwards[::-1] == inside.answers(given, Call(prompts, drawn), rows=1)["answers"][0]
    assert len({tuple(answer) for answer in (*twice, *others[0], *others[1])}) == 20


def test_a_prompt_is_read_once_for_all_its_samples_and_a_follow_up_reads_only_itself(tiny_model):
    prompts, stops = inside.prompts((140, 30)), tuple(range(0, 384, 5))
    call = Call(prompts * 7, Sampling(60, stops, 2.0), (11, 12, 13))
    found = inside.answers({"model_name_or_path": tiny_model} | CPU, call, rows=3)
    followed = sum(None in own for own in found["log_probs"][0])
    assert followed > 7 and found["read"] == [139 + 29 + 3 * followed]


@pytest.mark.slow(but=["qwen3.5"])
@pytest.mark.parametrize("name", ["qwen3.5", "gemma3", "lfm2"])
def test_a_shared_prefix_is_read_once_and_changes_no_answer(xla, miniature, name):
    start, *ends = inside.prompts((135, 1, 3, 9, 40, 2, 7, 7, 20))
    given, call = {"model_name_or_path": miniature(name)}, Call([start + end for end in ends], Sampling(4, ()))
    on_xla, model = xla(4).submit(inside.answers, xla(4).settings(given), call), as_trained(miniature(name), name)
    unshared = sum(len(prompt) - 1 for prompt in call.prompts)
    for found, saved in ((inside.answers(given | CPU, call, rows=8), 7 * 135), (on_xla.result(), 4 * 128)):
        assert found["read"] == [unshared - saved]
        for prompt, answer, logs in zip(call.prompts, found["answers"][0], found["log_probs"][0], strict=True):
            assert logs == pytest.approx(log_probs_of(model, prompt, answer), abs=1e-4)


def test_the_penalty_counts_the_prompt_and_the_answer_as_in_transformers(xla, tiny_model):
    given, call = (
        {"model_name_or_path": tiny_model},
        Call(inside.prompts((5, 40)), Sampling(40, (), repetition_penalty=1.4)),
    )
    on_xla, model = xla(4).submit(inside.answers, xla(4).settings(given), call), oracle.load(tiny_model)
    options = {"max_new_tokens": 40, "do_sample": False, "eos_token_id": 10**6, "repetition_penalty": 1.4}
    wanted = [model.generate(torch.tensor([one]), **options)[0, len(one) :].tolist() for one in call.prompts]
    assert inside.answers(given | CPU, call)["answers"] == on_xla.result()["answers"] == [wanted]
    assert wanted != oracle.greedy(model, call.prompts, 40, [10**6])


def test_fewer_rows_are_taken_if_memory_gives_out(tiny_model, capsys):
    given, call = {"model_name_or_path": tiny_model} | CPU, Call(inside.prompts(), Sampling(4))
    own = FsdpBackend._decoder

    def small(backend, shape):
        if shape.rows > 2:
            raise torch.OutOfMemoryError("out of memory")
        return own(backend, shape)

    with patch.object(FsdpBackend, "_decoder", small):
        assert inside.answers(given, call, rows=8)["answers"] == inside.answers(given, call)["answers"]
    assert capsys.readouterr().err.count("half as many") == 2


def test_an_answer_ends_with_the_table_of_positions(tmp_path):
    given = {"model_name_or_path": tiny.model(tmp_path, "gpt2", max_position_embeddings=40), "max_length": 16} | CPU
    prompts = inside.prompts((37, 3))
    long, short = inside.answers(given, (prompts, Sampling(8)))["answers"][0]
    model = oracle.load(tmp_path)
    assert [long, short] == [oracle.greedy(model, [p], n, [10**6])[0] for p, n in zip(prompts, (4, 8), strict=True)]
    with pytest.raises(UserError, match="A prompt has 41 tokens, and this model can go on from 40"):
        inside.answers(given, (inside.prompts([41]), Sampling()))


def test_a_model_that_our_cache_would_get_wrong_is_found_out(tiny_model):
    from transformers.models.llama.modeling_llama import LlamaMLP

    files, own = files_of(tiny_model, None, False), LlamaMLP.forward
    assert caching_of(files).why_not is None
    with patch.object(LlamaMLP, "forward", lambda self, x: own(self, x) * (1 + (x.shape[1] == 1))):
        assert "logits change" in caching_of(files).why_not
