"""Compare a fast path with the plain one, on the device that is about to use it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from xlatune.errors import first_line
from xlatune.model.attention import Heads, Kernel, Rule, plain
from xlatune.utils.console import say, warn

# The error's norm over the reference's. On a CPU, rounding alone gives 0.004 in bf16 and 0.0004 in
# fp16, and a kernel that lets examples see each other gives 0.7.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.03}

Results = Callable[[], Iterable[Tensor]]
Probe = dict[str, Tensor]  # query, key, value, segments, grad
# Runs `function` on the device with the probe's tensors, and returns its results on the CPU.
Runner = Callable[[Callable[[Probe], Probe], Probe], Probe]


def trusted(name: str, kernel: Kernel, layers: Sequence[Heads], dtype: torch.dtype, length: int, run: Runner) -> bool:
    """Whether `kernel` agrees with fp32 attention on the CPU, forward and backward, for this model's heads."""
    rules: dict[Heads, list[Rule]] = {}
    for heads in dict.fromkeys(layers):
        rule = Rule(heads.width**-0.5, length // 3 if heads.is_windowed else None, heads.softcap)
        rules.setdefault(heads._replace(softcap=None, is_windowed=False), []).append(rule)

    def on_device() -> Iterator[Tensor]:
        for heads, these in rules.items():
            yield from run(partial(_both_ways, kernel, rules=these), _probe(heads, length, dtype)).values()

    def on_cpu() -> Iterator[Tensor]:
        for heads, these in rules.items():
            exact = {key: t.float() if t.is_floating_point() else t for key, t in _probe(heads, length, dtype).items()}
            yield from _both_ways(plain, exact, these).values()

    if not agrees(f"The {name} attention kernel", "plainer attention", on_device, on_cpu, TOLERANCE[dtype]):
        return False
    say(f"Attention: the {name} kernel, which agrees with plain attention on this device.")
    return True


def agrees(what: str, instead: str, fast: Results, reference: Results, tolerance: float) -> bool:
    """Warns when it does not."""
    try:
        got = [tensor.detach().float().cpu() for tensor in fast()]
    except Exception as error:  # what does not build or run is dropped like what is wrong
        warn(f"{what} does not run here ({first_line(error)}). Using {instead}.")
        return False
    pairs = zip(got, (tensor.detach().float().cpu() for tensor in reference()), strict=True)
    worst = float(
        torch.stack(
            [(found - want).norm() / want.norm().clamp(min=1e-12) for found, want in pairs] or [torch.zeros(())]
        ).max()
    )
    if not worst <= tolerance:
        warn(f"{what} is off by {worst:.2g} on this device. Using {instead}.")
    return worst <= tolerance


def _probe(heads: Heads, length: int, dtype: torch.dtype) -> Probe:
    generator = torch.Generator().manual_seed(0)
    keys = min(heads.keys, 2)  # two groups show a mix-up between them; more only cost time
    queries = heads.queries // heads.keys * keys
    shapes = {
        "query": (queries, length, heads.width),
        "key": (keys, length, heads.width),
        "value": (keys, length, heads.value_width),
        "grad": (length, queries, heads.value_width),
    }
    probe = {name: torch.randn(1, *shape, generator=generator).to(dtype) for name, shape in shapes.items()}
    edges = torch.tensor([length // 7, length * 5 // 6])
    return probe | {"segments": (torch.arange(length)[None, :, None] >= edges).sum(-1).int() + 1}


def _both_ways(kernel: Kernel, probe: Probe, rules: list[Rule]) -> Probe:
    results: Probe = {}
    for number, rule in enumerate(rules):
        query, key, value = (probe[name].detach().requires_grad_() for name in ("query", "key", "value"))
        output = kernel(query, key, value, probe["segments"], rule)
        grads = torch.autograd.grad(output, (query, key, value), probe["grad"])
        results |= {f"{number}/{index}": tensor.detach() for index, tensor in enumerate((output, *grads))}
    return results
