"""Functions that run in an XLA child process, and watch a real run from within."""

import contextlib
import io
import itertools
import os
from functools import partial
from pathlib import Path
from unittest.mock import DEFAULT, patch

import pytest
import torch

from tests.support.children import train


def _modules(settings):
    from xlatune.backends.xla.runtime import environment

    environment.prepare(None, settings["num_devices"])
    from xlatune.backends.xla.runtime import private
    from xlatune.backends.xla.spmd import backend

    return backend, private


def watch(settings):
    """Train, noting XLA's own counters as each step starts, and how the state lies on the devices at the end."""
    backend, private = _modules(settings)
    import torch_xla.debug.metrics as metrics

    seen = {"compilations": [], "reads": []}
    from xlatune.backends.xla.fsdpv2.backend import Fsdpv2Backend

    kind = Fsdpv2Backend if settings.get("xla_strategy") == "fsdpv2" else backend.XlaBackend
    step, close = kind.train_step, kind.close

    def samples(name):
        return (metrics.metric_data(name) or [0])[0]

    def noting_step(self, *args):
        seen["compilations"].append(samples("CompileTime"))
        seen["reads"].append(samples("TransferFromDeviceTime"))
        return step(self, *args)

    def noting_close(self):
        seen["compilations"].append(samples("CompileTime"))
        seen["fallbacks"] = metrics.executed_fallback_ops()
        members = {unit.first.name: len(unit.weights) for unit in self.step.layout.units}
        seen["sizes"] = {  # of one layer's part of a stack
            name: tuple(t.numel() // members.get(name.split("/")[0], 1) for t in (whole, private.to_shards(whole)[0]))
            for name, whole in self.state.items()
        }
        seen["shards"] = {name: tuple(private.to_shards(whole)[0].shape) for name, whole in self.state.items()}
        close(self)

    metrics.clear_all()
    with patch.multiple(kind, train_step=noting_step, close=noting_close):
        train(settings)
    return seen


def watch_after_other_work(settings):
    """The same, with a tensor that has not been computed yet."""
    import torch
    import torch_xla

    watch(settings | {"output_dir": settings["output_dir"] + "-first", "max_steps": 1, "use_peft": True})
    pending = torch.ones(3).to(torch_xla.device()).cumsum(0)
    return watch(settings) | {"pending": pending.tolist()}


class _Traced(BaseException):
    """No fault of the step."""


def step_module(settings):
    """The module that the run's first step would compile, as a proto and as text."""
    _, private = _modules(settings)
    import torch_xla

    def capture(outputs, donated):
        raise _Traced(private.module_of(outputs), torch_xla._XLAC._get_xla_tensors_hlo(outputs))

    with patch.object(private, "compile_graph", capture), pytest.raises(_Traced) as traced:
        train(settings)
    return traced.value.args


def as_planned(dump, donated):
    """A module that XLA dumped, taken to StableHLO and back as a planned one is."""
    from xlatune.patches import jax_private

    content = Path(dump).read_bytes()  # an HloProto, whose first field is the module
    start = 1 + next(place for place in range(1, 10) if content[place] < 128)
    length = sum((byte & 127) << 7 * place for place, byte in enumerate(content[1:start]))
    return jax_private.with_donors(content[start : start + length], donated)[1].as_hlo_text()


def with_tpu_matmuls(function, settings):
    """Call `function` with fp32 matmuls traced as they are for a TPU."""
    _modules(settings)
    from xlatune.backends.xla.lowering import matmul

    with matmul.as_on_tpu():
        return function(settings)


def with_stacks_filled_on_the_devices(settings):
    _modules(settings)
    with patch("xlatune.backends.xla.spmd.state.SMALL_STACK", 0):
        train(settings)


def train_with_one_refusal(settings):
    """Only a TPU's compiler checks memory, so its words are put into the CPU's mouth."""
    _, private = _modules(settings)
    words = "RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory space hbm."
    answers = itertools.chain([ValueError(words)], itertools.repeat(DEFAULT))
    with patch.object(private, "compile_graph", side_effect=answers, wraps=private.compile_graph):
        train(settings)


def without_private_calls(settings):
    _, private = _modules(settings)
    with patch.object(private, "_C", None):
        train(settings)


def with_a_fault(settings, name, error):
    """In one of the private calls. Returns what the run said."""
    _, private = _modules(settings)
    with patch.object(private, name, side_effect=error), contextlib.redirect_stderr(io.StringIO()) as said:
        train(settings)
    return said.getvalue()


def longest_repeats(kinds):
    from xlatune.backends.xla.layers import repeats

    found = repeats.longest_repeats(kinds)
    return found and tuple(found[:3])


def rotation_error(settings):
    _, private = _modules(settings)
    import torch_xla
    from transformers.models.llama import modeling_llama as llama

    from xlatune.backends.xla.lowering.rotary import rotating_by_matmul
    from xlatune.backends.xla.spmd.backend import XlaBackend
    from xlatune.config import SFTConfig

    heads = torch.randn(2, 3, 5, 32).bfloat16()
    on_device = XlaBackend(SFTConfig(**settings), None).sharding.put_whole(heads)
    with rotating_by_matmul(llama.LlamaRMSNorm(1)):
        rotated = llama.rotate_half(on_device)
    matmuls = torch_xla._XLAC._get_xla_tensors_hlo([rotated]).count(" dot(")
    return matmuls, (rotated.cpu() - llama.rotate_half(heads)).abs().max().item()


def train_with_leaking_splash(settings):
    _modules(settings)
    from xlatune.backends.xla.kernels.splash import Splash

    attend = Splash.__call__

    def leaking(self, query, key, value, segments, *rest):
        return attend(self, query, key, value, segments * 0, *rest)

    with patch.object(Splash, "__call__", leaking), contextlib.redirect_stderr(io.StringIO()) as said:
        train(settings)
    return said.getvalue()


def train_with_forgetful_scan(settings):
    _modules(settings)
    from xlatune.backends.xla.kernels.recurrence import Scanned

    forgetting = patch.object(Scanned, "states", lambda self, kept, mixed, added, reverse: added * 0)
    with forgetting, contextlib.redirect_stderr(io.StringIO()) as said:
        result = train(settings)
    return said.getvalue(), result


def routing_errors(settings, kernel):
    """Of one graph, for each of the hard routings."""
    backend, private = _modules(settings)
    from tests.support import routing
    from xlatune.backends.xla.kernels.choice import grouped_kind
    from xlatune.backends.xla.kernels.experts import ShardedExperts
    from xlatune.backends.xla.spmd.graph import Graph
    from xlatune.config import SFTConfig

    sharding = backend.XlaBackend(SFTConfig(**settings), None).sharding
    experts, graph, errors = ShardedExperts(grouped_kind(kernel, None, sharding), sharding), None, []

    def whole(tensors):
        return {name: sharding.constrain(tensor, {}) for name, tensor in routing.both_ways(experts, tensors).items()}

    for seed in range(4):
        given = routing.case(seed, tokens=600)
        inputs, expected = {name: sharding.put_whole(t) for name, t in given.items()}, routing.expected(given)
        graph = graph or Graph(whole, inputs)
        found = {name: private.to_shards(tensor)[0] for name, tensor in graph(inputs).items()}
        errors.append(max(((found[name] - want).norm() / want.norm()).item() for name, want in expected.items()))
    return errors


def train_without_accelerate(settings):
    torch.ones(1, requires_grad=True).backward()  # fixes autograd's threads before torch_xla is there
    import accelerate
    from accelerate.state import PartialState

    refuse = {"side_effect": AssertionError("accelerate was started")}
    with (
        patch.object(accelerate.Accelerator, "__init__", **refuse),
        patch.object(accelerate.FullyShardedDataParallelPlugin, "__init__", **refuse),
        patch.object(PartialState, "__init__", **refuse),
    ):
        train(settings)


def train_after_xla_started_in_bf16(settings):
    os.environ.update(XLA_USE_BF16="1")
    import torch_xla.runtime as xr

    xr.use_spmd()
    torch.ones(2, device="xla").cpu()
    train(settings)


def dropout_masks(settings, share):
    """Two masks, one after the other, for four rows."""
    _modules(settings)
    from xlatune.backends.xla.lowering.rewrite import Rewrites
    from xlatune.backends.xla.spmd.backend import XlaBackend
    from xlatune.config import SFTConfig

    backend = XlaBackend(SFTConfig(**settings), None)

    def drop(inputs):
        with Rewrites(backend.sharding, inputs["seeds"]):
            return {name: torch.nn.Dropout(share)(inputs["ones"]) for name in ("first", "second")}

    from xlatune.backends.xla.runtime import private
    from xlatune.backends.xla.spmd import graph

    inputs = {"ones": torch.ones(4, 128, 256), "seeds": torch.arange(4, dtype=torch.int32)}
    inputs = {name: backend.sharding.put_batch(tensor) for name, tensor in inputs.items()}
    return [private.to_shards(tensor)[0].numpy() for tensor in graph.Graph(drop, inputs)(inputs).values()]


def blocked_attention_error(settings, length, lengths, window, softcap, has_sinks):
    _modules(settings)
    from tests.model.test_attention import compare_with_sdpa
    from xlatune.backends.xla.kernels.blocked import Blocked

    return compare_with_sdpa(Blocked(max(lengths)), length, lengths, window, softcap, has_sinks)


def splash_on(settings, layouts, window, has_sinks):
    """For each list of lengths: the error, and whether the third block's results survive NaNs in the first's values."""
    backend, private = _modules(settings)
    from tests.model.test_attention import compare_with_sdpa
    from xlatune.backends.xla.kernels.splash import Splash
    from xlatune.backends.xla.spmd.graph import Graph
    from xlatune.config import SFTConfig

    sharding, graphs, is_finite = backend.XlaBackend(SFTConfig(**settings), None).sharding, [], []

    def run(rule, **tensors):
        @torch.enable_grad()
        def both_ways(given):
            leaves = [given[name].requires_grad_() for name in ("query", "key", "value", "sinks") if name in given]
            output = Splash(sharding, 640, None)(*leaves[:3], given["segments"], rule, *leaves[3:])
            return dict(enumerate([output.detach(), *torch.autograd.grad(output, leaves, given["grad"])]))

        inputs = {name: sharding.put_whole(tensor) for name, tensor in tensors.items() if tensor is not None}
        graphs[:] = graphs or [Graph(both_ways, inputs)]
        return [private.to_shards(tensor)[0] for tensor in graphs[0](inputs).values()]

    class OnXla(torch.autograd.Function):
        @staticmethod
        def forward(ctx, query, key, value, segments, rule, sinks):
            ctx.run = partial(run, rule, query=query, key=key, value=value, segments=segments, sinks=sinks)
            poisoned, ones = value.index_fill(2, torch.arange(128), torch.nan), torch.ones(1, 640, 6, 16)
            output, *grads = ctx.run(value=poisoned, grad=ones)
            is_finite.append(all(t[:, :, 256:384].isfinite().all() for t in (output.transpose(1, 2), *grads[:3])))
            return ctx.run(grad=ones)[0]

        @staticmethod
        def backward(ctx, grad):
            _, query, key, value, *sinks = ctx.run(grad=grad)
            return query, key, value, None, None, *(sinks or [None])

    return [compare_with_sdpa(OnXla.apply, 640, lengths, window, None, has_sinks) for lengths in layouts], is_finite


def splash_around_images(settings):
    """The largest error against torch's attention. Two sequences have their images in other places."""
    backend, private = _modules(settings)
    from xlatune.backends.xla.kernels.splash import Splash
    from xlatune.backends.xla.spmd.graph import Graph
    from xlatune.config import SFTConfig
    from xlatune.model.attention.packed import Rule

    torch.manual_seed(0)
    sharding, places = backend.XlaBackend(SFTConfig(**settings), None).sharding, torch.arange(600)
    segments, images = 1 + (places >= torch.tensor([[420], [90]])).int(), torch.zeros(2, 600, dtype=torch.int32)
    images[0, 100:400], images[1, 250:260], images[1, 500:590] = 1, 2, 3
    together = (images[:, :, None] == images[:, None]) & (images[:, None] > 0)
    given = {name: torch.randn(2, 2, 600, 16) for name in ("query", "key", "value", "grad")}
    given |= {"segments": segments, "ahead": together.triu(1).sum(-1).int()}

    @torch.enable_grad()
    def both_ways(attend, tensors):
        leaves = [tensors[name].detach().requires_grad_() for name in ("query", "key", "value")]
        output = attend(*leaves, tensors)
        return dict(enumerate([output.detach(), *torch.autograd.grad(output, leaves, tensors["grad"])]))

    def splash(query, key, value, tensors):
        rule = Rule(0.3, 200, ahead=tensors["ahead"])
        return Splash(sharding, 510, None)(query, key, value, tensors["segments"], rule).transpose(1, 2)

    back = places[:, None] - places
    mask = (segments[:, :, None] == segments[:, None]) & ((back >= 0) | together) & (back < 200)
    sdpa = partial(torch.nn.functional.scaled_dot_product_attention, attn_mask=mask[:, None], scale=0.3)
    wanted = both_ways(lambda query, key, value, _: sdpa(query, key, value), given)
    inputs = {name: sharding.put_whole(tensor) for name, tensor in given.items()}
    found = Graph(partial(both_ways, splash), inputs)(inputs)
    return max((private.to_shards(found[name])[0] - wanted[name]).abs().max().item() for name in wanted)


def with_tpu_lowering(function, *args):
    """torch_xla's C++ asks the variable how to lower while it traces. Its Python, and the runtime, keep the CPU."""
    _, private = _modules(args[0])
    tracing = private.tracing

    @contextlib.contextmanager
    def as_on_tpu():
        os.putenv("PJRT_DEVICE", "TPU")
        try:
            with tracing():
                yield
        finally:
            os.putenv("PJRT_DEVICE", "CPU")

    with patch.object(private, "tracing", as_on_tpu):
        return function(*args)


def gathered_and_scattered(settings, values, index):
    backend, private = _modules(settings)
    from xlatune.backends.xla.spmd.graph import Graph
    from xlatune.config import SFTConfig

    def work(given):
        values, index = given.values()
        return {"gathered": values.gather(1, index[:2]), "scattered": values.scatter(1, index, values[:, :3] * 0 + 7)}

    put = backend.XlaBackend(SFTConfig(**settings), None).sharding.put_whole
    inputs = {"values": put(torch.tensor(values)), "index": put(torch.tensor(index))}
    return [private.to_shards(tensor)[0].tolist() for tensor in Graph(work, inputs)(inputs).values()]


def missing_private_names():
    import re

    import torch_xla

    from xlatune.backends.xla.runtime import private

    used = set(re.findall(r"\b_C\.(\w+)", Path(private.__file__).read_text()))
    return len(used), sorted(name for name in used if not hasattr(torch_xla._XLAC, name))


def with_many_parameters(count):
    """Two runs of a graph that adds its last input to each of the others, which are sharded and donated."""
    from xlatune.backends.xla.runtime import environment

    environment.prepare(None, 4)
    from xlatune.backends.xla.runtime import startup
    from xlatune.backends.xla.spmd.graph import Graph
    from xlatune.backends.xla.spmd.sharding import BATCH, Sharding
    from xlatune.distributed.mesh import Mesh

    sharding = Sharding.of_this_host(Mesh(1, startup.start_spmd(None)[0]))
    state = {str(number): sharding.put_batch(torch.arange(4.0) + number) for number in range(count)}
    step = {"step": sharding.put_whole(torch.tensor([0.5]))}
    graph = Graph(lambda given: {n: sharding.constrain(given[n] + given["step"], BATCH) for n in state}, state | step)
    for _ in range(2):
        state = graph(state | step)
    return torch.stack([sharding.take_batch(state[str(number)]) for number in range(count)]).tolist()
