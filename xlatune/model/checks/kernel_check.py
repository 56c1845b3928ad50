"""Compare a fast path with the plain one, on the device that is about to use it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from xlatune.errors import first_line
from xlatune.model.attention.kv_cache import scored
from xlatune.model.attention.packed import Heads, Kernel, Rule, plain
from xlatune.model.forward import Capabilities
from xlatune.model.linear_attention.recurrence import Recurrence, State
from xlatune.model.moe.experts import Mixture
from xlatune.model.moe.grouped_matmul import ByExpert, Grouped, Stack
from xlatune.utils.console import say, warn

# The error's norm over the reference's. On a CPU, rounding alone gives 0.004 in bf16 and 0.0004 in
# fp16, and a kernel that lets examples see each other gives 0.7.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.03}

Results = Callable[[], Iterable[Tensor]]
Probe = dict[str, Tensor]  # each with a first dimension of 1, for the sequences
Function = Callable[[Probe], Probe]
# Runs `function` on the device with the probe's tensors, and returns its results on the CPU.
Runner = Callable[[Function, Probe], Probe]
OF_A_CACHE = ("query", "keys", "values", "hidden", "lengths", "layer")
_WIDEST = 3072  # of an expert's matrix in a probe. A wider one only has more of the same tiles


def trusted(name: str, kernel: Kernel, model: Capabilities, dtype: torch.dtype, length: int, run: Runner) -> bool:
    """Whether `kernel` agrees with fp32 attention on the CPU, forward and backward, for this model's heads."""
    rules: dict[Heads, list[Rule]] = {}
    for heads in dict.fromkeys(model.all_heads):
        window = length // 3 if heads.is_windowed else None
        rule = Rule(heads.width**-0.5, window, heads.softcap, ahead=0 if heads.is_causal else (window or length) - 1)
        rules.setdefault(heads._replace(softcap=None, is_windowed=False), []).append(rule)

    cases: list[tuple[Function, Function, Probe]] = []
    for heads, these in rules.items():
        has_image = heads.is_causal and model.vision is not None and model.vision.ahead != "none"
        probe = _probe(heads, length, dtype) | (_image(length) if has_image else {})
        cases.append((partial(_both_ways, kernel, these), partial(_both_ways, plain, these), probe))
    if not _all_agree(f"The {name} attention kernel", "plainer attention", cases, dtype, run):
        return False
    say(f"Attention: the {name} kernel, which agrees with plain attention on this device.")
    return True


def trusted_grouped(
    name: str, kind: Callable[[Tensor, int], Grouped], layers: Sequence[Mixture], dtype: torch.dtype, run: Runner
) -> bool:
    """For this model's matrices and an adapter's, in uneven groups of which one is empty."""
    groups = torch.arange(3, dtype=torch.int32).repeat_interleave(torch.tensor([270, 0, 42]))[None]

    def both_ways(kind: Callable[[Tensor, int], Grouped], probe: Probe) -> Probe:
        rows, stack = (probe[key][0].detach().requires_grad_() for key in ("rows", "stack"))
        output = kind(probe["groups"][0], len(stack)).linear(rows, Stack((stack,), True))
        results = output, *torch.autograd.grad(output, (rows, stack), probe["grad"][0])
        return {str(index): tensor.detach()[None] for index, tensor in enumerate(results)}

    cases = []
    for sides in sorted({s for m in layers for s in ((m.up, m.hidden), (m.hidden, m.inner), (16, m.hidden))}):
        outputs, inputs = (min(side, _WIDEST) for side in sides)
        probe = _noise({"rows": (312, inputs), "stack": (3, outputs, inputs), "grad": (312, outputs)}, dtype)
        cases.append((partial(both_ways, kind), partial(both_ways, ByExpert), probe | {"groups": groups}))
    if not _all_agree(f"The {name} kernel for experts", "plain matmuls", cases, dtype, run):
        return False
    say(f"Experts: sparse, with the {name} kernel, which agrees with plain matmuls on this device.")
    return True


def trusted_on_cache(
    kernel: Callable[[float | None, Probe], Probe], layers: Sequence[Heads], dtype: torch.dtype, run: Runner
) -> bool:
    """A kernel for one token a row, with rows of unequal lengths. The cache has three for each of two layers."""

    def reference(softcap: float | None, probe: Probe) -> Probe:
        query, keys, values, hidden = (probe[name][0] for name in OF_A_CACHE[:4])
        scores, mix = scored(query, keys[3:], values[3:], hidden > 0, Rule(1.0, softcap=softcap))
        return {"0": scores.logsumexp(-1, keepdim=True)[None], "1": mix(scores.softmax(-1))[None]}

    lengths, size, cases = torch.tensor([[5, 640, 300]], dtype=torch.int32), 640, []
    where = {"hidden": (torch.arange(size) >= lengths[..., None, None]).int(), "lengths": lengths}
    for heads in dict.fromkeys(heads._replace(is_windowed=False, has_sinks=False) for heads in layers):
        shapes = {"keys": (6, heads.keys, size, heads.width), "values": (6, heads.keys, size, heads.value_width)}
        probe = _noise({"query": (3, heads.keys, heads.queries // heads.keys, heads.width), **shapes}, dtype)
        probe |= where | {"query": probe["query"] * heads.width**-0.5, "layer": torch.ones(1, 1, dtype=torch.int32)}
        cases.append((partial(kernel, heads.softcap), partial(reference, heads.softcap), probe))
    return _all_agree("The kernel for a cache", "plain attention", cases, dtype, run)


def trusted_recurrence(recurrence: Recurrence, layers: Sequence[State], dtype: torch.dtype, run: Runner) -> bool:
    """As a gated delta net's, with slow decay and examples that end inside chunks."""
    names, length = ("query", "key", "value", "decay", "beta"), 3 * recurrence.chunk

    def both_ways(recurrence: Recurrence, probe: Probe) -> Probe:
        query, key, value, decay, beta = leaves = [probe[name].detach().requires_grad_() for name in names]
        key = key * key.square().sum(-1, keepdim=True).rsqrt()
        output = recurrence(query, key, value, -0.02 * decay.abs(), beta.sigmoid(), probe["segments"])
        results = output, *torch.autograd.grad(output, leaves, probe["grad"])
        return {str(index): tensor.detach() for index, tensor in enumerate(results)}

    cases = []
    for _, keys, values in dict.fromkeys(layers):
        widths = zip((*names, "grad"), (keys, keys, values, 1, 1, values), strict=True)
        probe = _noise({name: (length, 2, width) for name, width in widths}, dtype) | _segments(length)
        cases.append((partial(both_ways, recurrence), partial(both_ways, Recurrence()), probe))
    return _all_agree("The scan over a recurrence's chunks", "unrolled chunks", cases, dtype, run)


def _all_agree(
    what: str, instead: str, cases: Sequence[tuple[Function, Function, Probe]], dtype: torch.dtype, run: Runner
) -> bool:
    """Each case is a function for the device, one for the CPU in fp32, and their input."""

    def on_device() -> Iterator[Tensor]:
        for fast, _, probe in cases:
            yield from run(fast, probe).values()

    def on_cpu() -> Iterator[Tensor]:
        for _, reference, probe in cases:
            yield from reference({key: t.float() if t.is_floating_point() else t for key, t in probe.items()}).values()

    return agrees(what, instead, on_device, on_cpu, TOLERANCE[dtype])


def agrees(what: str, instead: str, fast: Results, reference: Results, tolerance: float) -> bool:
    """Warns when it does not."""
    try:
        got = [tensor.detach().float().cpu() for tensor in fast()]
    except Exception as error:  # what does not build or run is dropped like what is wrong
        warn(f"{what} does not run here ({first_line(error)}). Using {instead}.")
        return False
    pairs = zip(got, (tensor.detach().float().cpu() for tensor in reference()), strict=True)
    errors = [(found - want).norm() / want.norm().clamp(min=1e-12) for found, want in pairs]
    worst = float(torch.stack(errors or [torch.zeros(())]).max())
    if not worst <= tolerance:
        warn(f"{what} is off by {worst:.2g} on this device. Using {instead}.")
    return worst <= tolerance


def _probe(heads: Heads, length: int, dtype: torch.dtype) -> Probe:
    keys = min(heads.keys, 2)  # two groups show a mix-up between them; more only cost time
    queries = heads.queries // heads.keys * keys
    shapes: dict[str, tuple[int, ...]] = {
        "query": (queries, length, heads.width),
        "key": (keys, length, heads.width),
        "value": (keys, length, heads.value_width),
        "grad": (length, queries, heads.value_width),
    }
    return _noise(shapes | ({"sinks": (queries,)} if heads.has_sinks else {}), dtype) | _segments(length)


def _noise(shapes: Mapping[str, tuple[int, ...]], dtype: torch.dtype) -> Probe:
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(1, *shape, generator=generator).to(dtype) for name, shape in shapes.items()}


def _segments(length: int) -> Probe:
    edges = torch.tensor([length // 7, length * 5 // 8])
    return {"segments": (torch.arange(length)[None, :, None] >= edges).sum(-1).int() + 1}


def _image(length: int) -> Probe:
    """Inside the second of `_segments`, and over the edge of a kernel's first block."""
    places, end = torch.arange(length, dtype=torch.int32)[None], length * 3 // 8
    return {"ahead": torch.where(places >= length // 4, end - places, 0).clamp(min=0)}


def _both_ways(kernel: Kernel, rules: list[Rule], probe: Probe) -> Probe:
    results: Probe = {}
    for number, rule in enumerate(rules):
        leaves = [probe[name].detach().requires_grad_() for name in ("query", "key", "value", "sinks") if name in probe]
        query, key, value, *sinks = leaves
        output = kernel(
            query, key, value, probe["segments"], replace(rule, ahead=probe.get("ahead", rule.ahead)), *sinks
        )
        grads = torch.autograd.grad(output, leaves, probe["grad"])
        results |= {f"{number}/{index}": tensor.detach() for index, tensor in enumerate((output, *grads))}
    return results
