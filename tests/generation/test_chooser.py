"""Draws against the distributions that transformers' own logits processors give, by seeded chi-square tests."""

import itertools
from dataclasses import replace

import pytest
import torch
import transformers
from scipy.stats import chisquare

from tests.generation import inside
from tests.support import oracle
from xlatune.generation.chooser import Chooser, CpuChooser, EagerChooser, Rows
from xlatune.generation.sampling import Sampling
from xlatune.model.attention.packed import plain
from xlatune.model.ops import DeviceOps, TpuOps

DRAWS, LEAST_P = 20_000, 1e-4
SETTINGS = {"temperature": 1.6, "top_k": 300, "top_p": 0.9, "min_p": 0.004, "repetition_penalty": 1.7}
COMBINED = [names for count in range(6) for names in itertools.combinations(SETTINGS, count)]
LOGITS = 1.5 * torch.randn(700, generator=torch.Generator().manual_seed(0))  # several groups, and a part of one
HISTORY = torch.cat([LOGITS.topk(6).indices[::2], LOGITS.topk(200).indices[-5:], torch.arange(640, 700)]).int()


def distribution(logits, history, sampling):
    """In the order in which `generate` applies them."""
    changes = [transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))]
    changes += [transformers.TemperatureLogitsWarper(float(sampling.temperature))]
    changes += [transformers.TopKLogitsWarper(sampling.top_k)] if sampling.top_k else []
    changes += [transformers.TopPLogitsWarper(sampling.top_p), transformers.MinPLogitsWarper(sampling.min_p)]
    return transformers.LogitsProcessorList(changes)(history[None].long(), logits[None].clone())[0].double().softmax(0)


def p_value(tokens, shares):
    """0 if a token came that has no share. Those that are rare are counted together."""
    counts, wanted = torch.bincount(torch.as_tensor(tokens), minlength=len(shares)).double(), shares * len(tokens)
    if counts[shares == 0].any():
        return 0.0
    common = wanted >= 5
    found, expected = (torch.cat([one[common], one[~common].sum(0, keepdim=True)]) for one in (counts, wanted))
    return chisquare(found[expected > 0], expected[expected > 0]).pvalue


def drawn(kind, sampling, count=DRAWS, logits=LOGITS):
    """Neighbouring keys and positions, which a weak hash would show."""
    numbers = torch.arange(count, dtype=torch.int32)
    keys = torch.stack([numbers // 64, numbers % 8], 1)
    rows = Rows(torch.tensor([sampling.numbers] * count), keys, numbers // 8 % 8, HISTORY.expand(count, -1))
    return kind((TpuOps if kind is Chooser else DeviceOps)(plain), sampling.filters)(logits.expand(count, -1), rows)


def sampling_of(names):
    return Sampling(**{"temperature": 1.0} | {name: SETTINGS[name] for name in names})


@pytest.mark.parametrize("names", COMBINED, ids="+".join)
def test_draws_fit_transformers_distribution_and_are_the_same_on_every_kind_of_device(names):
    sampling = sampling_of(names)
    tokens, log_probs = drawn(CpuChooser, sampling)
    assert p_value(tokens, distribution(LOGITS, HISTORY, sampling)) > LEAST_P
    torch.testing.assert_close(log_probs, LOGITS.log_softmax(0)[tokens])
    for kind in (Chooser, EagerChooser):
        assert drawn(kind, sampling, 500)[0].equal(tokens[:500])


@pytest.mark.parametrize(
    "wrong",
    [{"temperature": 1.45}, {"top_k": 280}, {"top_p": 0.92}, {"min_p": 0.12}, {"repetition_penalty": 1.3}],
    ids=str,
)
def test_the_test_fails_a_sampler_that_is_a_little_wrong(wrong):
    right = sampling_of(SETTINGS)
    assert p_value(drawn(CpuChooser, replace(right, **wrong))[0], distribution(LOGITS, HISTORY, right)) < LEAST_P


def test_rounding_seldom_changes_a_draw():
    sampling, noise = Sampling(temperature=1.0), torch.randn(700, generator=torch.Generator().manual_seed(1))
    changed = drawn(CpuChooser, sampling)[0] != drawn(CpuChooser, sampling, logits=LOGITS + 1e-3 * noise)[0]
    assert changed.float().mean() < 2e-3


@pytest.mark.parametrize("kind", [Chooser, CpuChooser])
@pytest.mark.parametrize(
    "extreme", [{"temperature": 1e-40}, {"top_k": 1}, {"top_p": 1e-50}, {"min_p": 1.0}, {"top_k": 10**12, "min_p": 1.0}]
)
def test_a_setting_at_its_limit_gives_the_most_likely_token(kind, extreme):
    assert drawn(kind, Sampling(**{"temperature": 1.0} | extreme), 50)[0].eq(LOGITS.argmax()).all()


@pytest.mark.parametrize("backend", ["cpu", pytest.param("xla", marks=pytest.mark.slow)])
def test_a_models_first_and_second_tokens_fit_it(xla, tiny_model, backend):
    """The second is counted after the commonest first, so it shows if two positions' draws depend on each other."""
    sampling, model = (
        replace(sampling_of(SETTINGS), max_new_tokens=2, stop_tokens=(), temperature=0.5),
        oracle.load(tiny_model),
    )
    (prompt,), given = inside.prompts([6]), {"model_name_or_path": tiny_model, "backend": "cpu"}
    call = inside.Call([prompt] * DRAWS, sampling)
    if backend == "xla":
        (answers,) = xla(4).call(inside.answers, xla(4).settings(given), call, rows=128)["answers"]
    else:
        (answers,) = inside.answers(given, call, rows=512)["answers"]
    firsts = [first for first, _ in answers]
    common = int(torch.tensor(firsts).mode().values)
    for before, tokens in (
        (prompt, firsts),
        ([*prompt, common], [second for first, second in answers if first == common]),
    ):
        logits = model(input_ids=torch.tensor([before])).logits[0, -1].detach()
        assert len(tokens) > 1000 and p_value(tokens, distribution(logits, torch.tensor(before), sampling)) > LEAST_P
