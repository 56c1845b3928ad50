"""Faults that a device might have. Each keeps the loss, and is too deep in the model for a kernel's check to see."""

import contextlib
import io
from unittest.mock import patch

import torch

import xlatune


def with_wrong_gradient(tensor):
    return 1.5 * tensor - 0.5 * tensor.detach()


@contextlib.contextmanager
def _in_compiled_layers():
    """But for the first, which has a check of its own. Inductor would only take time."""
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaMLP

    build, forward, compile = LlamaDecoderLayer.__init__, LlamaMLP.forward, torch.compile

    def numbered(self, config, layer_idx):
        build(self, config, layer_idx)
        self.mlp.is_first = not layer_idx

    def faulty(self, hidden):
        return forward(
            self, with_wrong_gradient(hidden) if torch.compiler.is_compiling() and not self.is_first else hidden
        )

    with (
        patch.object(LlamaDecoderLayer, "__init__", numbered),
        patch.object(LlamaMLP, "forward", faulty),
        patch("torch.compile", lambda function, **options: compile(function, **{"backend": "eager"} | options)),
    ):
        yield


def _in_attention():
    from gpu_backend.backend import FsdpBackend

    ops_for = FsdpBackend._ops_for

    def faulty(self, micro_batch):
        ops = ops_for(self, micro_batch)
        if self._kernel == "sdpa":
            kernel, ops.kernel = ops.kernel, lambda query, *others: kernel(with_wrong_gradient(query), *others)
        return ops

    return patch.object(FsdpBackend, "_ops_for", faulty)


def _in_xla(name, only_scanned):
    from xlatune.backends.xla.runtime import environment

    environment.prepare(None, 4)
    from xlatune.backends.xla.layers.remat import Layers

    backward = Layers.backward

    def faulty(self, call, *others, **named):
        given, learned = backward(self, call, *others, **named)
        is_hit = call.iteration is not None or not only_scanned
        return given, {
            unit: grad * 1.5 if is_hit and name in unit.first.name else grad for unit, grad in learned.items()
        }

    return patch.object(Layers, "backward", faulty)


def _in_the_cache():
    from xlatune.backends.eager_decoding import InPlaceDecoder

    return patch.object(InPlaceDecoder, "write", lambda self, number, held, *_: held)


def _in_every_update():
    from xlatune.backends.eager import EagerBackend

    take = EagerBackend._take_gradients
    return patch.object(EagerBackend, "_take_gradients", lambda self: [-g for g in take(self)])


FAULTS = {
    "compiled layers": _in_compiled_layers,
    "attention": _in_attention,
    "scan": lambda: _in_xla("v_proj", True),
    "tuned step": lambda: _in_xla("v_proj", False),
    "cache": _in_the_cache,
    "every update": _in_every_update,
}


def train_with(fault, settings):
    """Returns what the run said."""
    with FAULTS[fault](), contextlib.redirect_stderr(io.StringIO()) as said:
        xlatune.train(xlatune.SFTConfig(**settings))
    return said.getvalue()
