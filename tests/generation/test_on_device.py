"""Generation on each backend, against transformers' own `generate` and logits."""

import collections
from unittest.mock import patch

import pytest
import torch

from tests.generation import inside
from tests.generation.inside import NEW, calls
from tests.model.test_published_families import as_trained
from tests.support import miniatures, oracle, tiny
from xlatune import UserError
from xlatune.distributed.mesh import Mesh
from xlatune.generation import on_device
from xlatune.generation.sampling import Sampling
from xlatune.model.attention.kv_cache import Slot
from xlatune.model.checks.kv_cache import caching_of
from xlatune.model.loading.files import files_of

CPU = {"backend": "cpu"}
ON_XLA = {
    "qwen3-moe": {"mesh": "fsdp=2,expert=2", "experts_kernel": "megablox"},
    "qwen3.5": {"mesh": "fsdp=2,context=2"},
    "qwen3.5-moe": {"mesh": "expert=4"},
    "qwen3": {"mesh": "data=2,tensor=2"},
}


def assert_as_transformers(found, model, tolerance=1e-4):
    (prompts, _), (others, _) = calls()
    greedy, dictated = found["answers"]
    assert greedy == oracle.greedy(model, prompts, NEW, [10**6])
    for number, (prompt, answer) in enumerate(zip(others, dictated, strict=True)):
        with torch.no_grad():
            wanted = model(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        assert (torch.tensor(found["logits"][number]) - wanted).abs().max() < tolerance * wanted.abs().max()


@pytest.mark.parametrize("name", miniatures.FAMILIES)
def test_a_miniature_answers_as_in_transformers_from_two_programs(xla, miniature, name):
    given = {"model_name_or_path": miniature(name)}
    on_xla = xla(4).submit(inside.answers, xla(4).settings(given | ON_XLA.get(name, {})), *calls())
    model = as_trained(miniature(name), name)
    with patch.object(on_device, "MOST_SEQUENCES", 4):  # so that there is a second batch
        assert_as_transformers(inside.answers(given | CPU, *calls()), model, 1e-3)
    assert_as_transformers(found := on_xla.result(), model, 1e-3)
    assert (found["compilations"], found["cpu_fallbacks"]) == (2, 0)


@pytest.mark.slow
def test_every_other_way_to_hold_the_model_answers_alike(xla, classic, cpu, tiny_model):
    given, model = {"model_name_or_path": tiny_model, "use_peft": True, "use_dora": True}, oracle.load(tiny_model)
    wrapped = xla(4).submit(inside.answers, xla(4).settings(given | {"xla_strategy": "fsdpv2"}), *calls())
    for found in cpu(2).call(inside.answers, given | CPU, *calls()):
        assert_as_transformers(found, model)
    assert_as_transformers(wrapped.result(), model)
    assert wrapped.result()["compilations"] <= 3
    assert_as_transformers(
        classic.call(inside.answers, classic.settings(given | {"xla_strategy": "classic"}), *calls()), model
    )


def test_4_bit_weights_answer_as_in_bitsandbytes(xla, tiny_model):
    from transformers import BitsAndBytesConfig

    given = {"model_name_or_path": tiny_model, "use_peft": True, "load_in_4bit": True}
    on_xla = xla(4).submit(inside.answers, xla(4).settings(given), *calls())
    rounding = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    model = oracle.load(tiny_model, quantization_config=rounding, device_map="cpu").dequantize().float()
    for found in (inside.answers(given | CPU, *calls()), on_xla.result()):
        assert_as_transformers(found, model)


def test_a_seed_gives_the_same_draws_on_any_devices_and_each_answer_ends_at_its_own_stop(cpu, tiny_model):
    prompts, given = inside.prompts((4, 9, 4, 30, 2)), {"model_name_or_path": tiny_model} | CPU
    free, other = inside.answers(given, *((prompts, Sampling(20, temperature=2.0, seed=n)) for n in (1, 2)))["answers"]
    assert free != other
    stops = free[0][2], free[3][10]
    cut = [answer[: next((n + 1 for n, token in enumerate(answer) if token in stops), None)] for answer in free]
    assert len(set(map(len, cut))) > 2
    for found in cpu(2).call(inside.answers, given, (prompts, Sampling(20, stops, 2.0, seed=1))):
        assert found["answers"] == [cut]


@pytest.mark.parametrize(
    ("options", "shares"),
    [({}, [0.5, 0.3, 0.15, 0.05]), ({"top_k": 2}, [5, 3, 0, 0]), ({"top_p": 0.9, "temperature": 0.5}, [25, 9, 0, 0])],
)
def test_draws_follow_the_distribution(options, shares):
    sampling, logits = Sampling(**{"temperature": 1.0} | options), torch.tensor([0.5, 0.3, 0.15, 0.05]).log()
    counts = collections.Counter(sampling.choose(logits, [0], number) for number in range(2000))
    assert [counts[token] / 2000 for token in range(4)] == pytest.approx([s / sum(shares) for s in shares], abs=0.03)
    assert all(counts[token] == 0 for token, share in enumerate(shares) if not share)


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


def test_the_cache_takes_a_tenth_of_a_device_at_most():
    slots, mesh = (Slot("by_token", (8, 128), 0),) * 64, Mesh(1, 8)  # of an 8B Llama
    shape = on_device.cache_shape(slots, 1000, 1500, 500, mesh, torch.bfloat16, 16 * 2**30)
    assert (shape.capacity, shape.sequences_per_device) == (2048, 6)
    assert shape.bytes_per_device(torch.bfloat16) == 6 * 2048 * 2**17
    assert on_device.cache_shape(slots, 3, 1500, 500, mesh, torch.bfloat16, 16 * 2**30).sequences_per_device == 1
