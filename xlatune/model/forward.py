"""What an objective may ask of a model: hidden states, and sums and log-probabilities through its output layer.

The model's own forward pass makes them. A batch holds at least the arrays of `data.collate.collate`.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from xlatune.errors import UserError
from xlatune.model.attention import packed as attention
from xlatune.model.attention.kv_cache import Cache
from xlatune.model.attention.shared_prefixes import is_random
from xlatune.model.divergence import Chunks, Divergence
from xlatune.model.heads import backbone_of, has_head
from xlatune.model.linear_attention.hybrids import Packing
from xlatune.model.linear_attention.recurrence import State
from xlatune.model.loss import Head
from xlatune.model.moe.experts import Mixture
from xlatune.model.moe.routers import Routers
from xlatune.model.ops import DeviceOps
from xlatune.model.teacher_head import TeacherHead, finished
from xlatune.model.vision.forward import showing
from xlatune.model.vision.traits import AHEAD, FEATURES, POSITIONS, Vision
from xlatune.utils.patching import replaced

T = TypeVar("T")
Batch = Mapping[str, Tensor]


class Capabilities(NamedTuple):
    """How a model must be run. Each reason is None where the fast way is right."""

    why_unpacked: str | None = None  # it keeps its own attention, and gets one example a sequence
    why_whole_logits: str | None = None
    why_no_router_loss: str | None = None
    heads: tuple[attention.Heads, ...] = ()  # of each layer, where the attention is ours
    is_hybrid: bool = False  # it has convolutions or recurrences, which are told of the packing
    states: tuple[State, ...] = ()  # of each recurrent layer, if so
    mixtures: tuple[Mixture, ...] = ()  # of each layer whose experts are sparse
    vision: Vision | None = None  # in a run that has images

    @property
    def has_sinks(self) -> bool:
        return any(heads.has_sinks for heads in self.heads)

    @property
    def all_heads(self) -> tuple[attention.Heads, ...]:
        return self.heads + (self.vision.heads if self.vision else ())


class Call(Generic[T]):
    """A function of a model and a batch. A sharding wrapper would look into a tuple or a dict, and round its floats."""

    def __init__(self, function: Callable[["Forward", Batch], T], batch: Batch, ops: DeviceOps) -> None:
        self.function, self.batch, self.ops = function, batch, ops


class LanguageModel(nn.Module):
    """The module that a backend shards. All that reads its weights runs inside `forward`."""

    def __init__(
        self,
        model: Any,
        capabilities: Capabilities,
        trained_in_head: Sequence[tuple[nn.Module, str]] = (),
        router_weight: float = 0.0,
        noise_alpha: float | None = None,
        teacher_head: TeacherHead | None = None,
    ) -> None:
        super().__init__()
        self.model, self.capabilities, self.trained_in_head = model, capabilities, trained_in_head
        self.routers, self.noise_alpha = Routers(model, router_weight), noise_alpha
        self.teacher_head = teacher_head
        self.is_random = bool(noise_alpha or is_random(model))  # in training

    def forward(self, call: Call[T]) -> T:
        return call.function(Forward(self, call.ops), call.batch)

    def dry_run(self, sequences: Tensor, ops: DeviceOps, images: Batch | None = None) -> None:
        """Call the layers as training does, to watch them. Only the arrays' shapes have to be right."""
        batch = dict.fromkeys(("tokens", "positions", "segments"), sequences)
        self(Call(Forward.hidden, {**batch, **(images or {})}, ops))


class Forward:
    """A model during one micro-batch, on one backend."""

    def __init__(self, language_model: LanguageModel, ops: DeviceOps) -> None:
        self._model, self._capabilities, self._ops = language_model.model, language_model.capabilities, ops
        self._routers, self._config = language_model.routers, self._model.config.get_text_config()
        self._noise_alpha = language_model.noise_alpha if language_model.training else None
        self._trained_in_head = () if self._capabilities.why_whole_logits else language_model.trained_in_head
        self._teacher_head = language_model.teacher_head
        self.is_random = language_model.training and language_model.is_random
        self._copies_apart = self.is_random or (language_model.training and bool(self._routers))  # of a shared prefix

    def hidden(self, batch: Batch, cache: Cache | None = None) -> Tensor:
        """[sequences, length, width]: what the model gives its output layer. With whole logits, those.

        That layer answers with a few known numbers in place of logits. What the model then makes
        of them shows whether `_finish` treats logits as the model does.
        """
        self._routers.clear(self._model)
        if self._capabilities.why_whole_logits or has_head(self._model):
            return self._run(batch, cache)
        seen: list[Tensor] = []
        known = torch.linspace(-50, 50, 8).view(1, 1, 8)

        def stand_in(hidden: Tensor) -> Tensor:
            seen.append(hidden)
            return known.clone()

        with replaced(self._model.get_output_embeddings(), "forward", stand_in):
            logits = self._run(batch, cache)
        if len(seen) != 1 or logits.shape != known.shape or not torch.allclose(logits.float(), self._finish(known)):
            raise UserError(f"{type(self._model).__name__} forms its logits in a way that xlatune cannot reproduce.")
        return seen[0]

    def hidden_sharing_prefixes(self, batch: Batch) -> Tensor:
        """The same for a micro-batch's own tokens. Where it is exact, a prefix that examples share is computed once."""
        prefixes = self._ops.prefixes
        if not prefixes or self._capabilities.is_hybrid or self._copies_apart or FEATURES in batch:
            return self.hidden(batch)
        with replaced(self._ops, "kernel", prefixes.around(self._ops.kernel, batch["segments"])):
            return prefixes.spread(self.hidden(prefixes.distinct(batch)))

    def cross_entropy(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Summed over the batch's targets. It forms the logits once, also if the output layer is trained."""
        return self.cross_entropy_and_hits(hidden, batch)[0]

    def cross_entropy_and_hits(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The same, and from the same logits the count of targets that are the most likely token."""
        return self._through_head(self._ops.loss, self._logits, hidden, batch)

    def predict(self, hidden: Tensor, batch: Batch, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        """In the shape of the targets, with no gradients: their log-probabilities, and the most likely tokens."""
        picked = self._ops.pick(hidden, batch["order"], batch["targets"])
        logs, tokens = self._ops.predict(*picked, _tempered(self._logits, temperature), self._config.vocab_size)
        return logs.reshape(batch["targets"].shape), tokens.reshape(batch["targets"].shape)

    def log_probs(self, hidden: Tensor, batch: Batch, temperature: float = 1.0) -> Tensor:
        """Of each of the batch's targets, in their shape, and 0 where there is none."""
        head = _tempered(self._logits_without_dropout, temperature)
        return self._through_head(self._ops.log_probs, head, hidden, batch).reshape(batch["targets"].shape)

    def states(self, hidden: Tensor, batch: Batch) -> Tensor:
        """[sequences, targets, width]: those of `hidden` that predict the batch's targets."""
        return self._ops.pick(hidden, batch["order"], batch["targets"])[0].reshape(*batch["targets"].shape, -1)

    def divergence(self, hidden: Tensor, states: Tensor, batch: Batch, kind: Divergence) -> tuple[Tensor, Tensor]:
        """From the teacher that has those `states`, and this model's entropy: each summed over the batch's targets."""
        hidden, chunks = self._beside_the_teacher(hidden, states, batch, kind)
        return chunks.summed(hidden, [getattr(*slot) for slot in self._trained_in_head])

    def divergences(self, hidden: Tensor, states: Tensor, batch: Batch, kind: Divergence) -> Tensor:
        """In the shape of the targets, with no gradients."""
        hidden, chunks = self._beside_the_teacher(hidden, states, batch, kind)
        return chunks.by_target(hidden)[0].reshape(batch["targets"].shape)

    def _beside_the_teacher(
        self, hidden: Tensor, states: Tensor, batch: Batch, kind: Divergence
    ) -> tuple[Tensor, Chunks]:
        teacher = self._teacher_head
        assert teacher
        hidden, targets = self._ops.pick(hidden, batch["order"], batch["targets"])

        def head(part: Tensor) -> Tensor:
            return self._logits(part)[..., : teacher.vocabulary]

        return hidden, Chunks(self._ops, kind, head, teacher, self._ops.as_picked(states), targets, teacher.vocabulary)

    def following(self, hidden: Tensor) -> Tensor:
        """The logits of the token after each sequence's last."""
        return self._logits(hidden[:, -1:])[:, 0]

    def logits_at(self, hidden: Tensor, places: Tensor, tokens: Tensor | None = None) -> Tensor:
        """[sequences, places, outputs], in float32: a head's, or the output layer's for `tokens` [sequences, any].

        Where a place is -1, they mean nothing.
        """
        pooled = self._ops.place(hidden, places)
        if tokens is None:
            return self._model.get_output_embeddings()(pooled).float()
        return self._ops.place(self._logits(pooled).mT, tokens).mT.float()

    def by_example(self, values: Tensor, batch: Batch) -> Tensor:
        """From the shape of the targets to that of the examples' own values: the sum over each one's targets."""
        counts = batch["counts"]
        numbers = torch.arange(counts[0].numel(), device=counts.device, dtype=torch.int32)
        # Not a matmul, which a TPU would round to bf16.
        own = torch.where(batch["examples"][..., None] == numbers, values.reshape(len(counts), -1, 1), 0.0)
        return own.sum(1).view(counts.shape)

    def by_target(self, values: Tensor, batch: Batch) -> Tensor:
        """The way back: for each target, its example's value."""
        numbers = torch.arange(values[0].numel(), device=values.device, dtype=torch.int32)
        return torch.where(batch["examples"][..., None] == numbers, values.reshape(len(values), 1, -1), 0.0).sum(-1)

    def by_token(self, values: Tensor, batch: Batch) -> Tensor:
        """From the shape of the targets to [sequences, length]: each value at the token that predicts its target."""
        return self._ops.spread(values, batch["order"])

    def sum_by_example(self, values: Tensor, batch: Batch) -> Tensor:
        """For each token, the sum of `values` [sequences, length] or [sequences, length, width] over its example."""
        if values.dim() == 2:
            return self.sum_by_example(values[..., None], batch)[..., 0]
        return self._ops.sum_by_example(values, batch["segments"])

    def with_router_loss(self, loss: Tensor, batch: Batch) -> Tensor:
        """In training, plus a mixture's balancing loss in the last `hidden`: each example's, times its targets."""
        if not (self._routers and torch.is_grad_enabled()):
            return loss
        return loss + self._routers.loss(self._model, batch["shares"], partial(self.sum_by_example, batch=batch))

    def _through_head(self, operation: Callable[..., T], head: Head, hidden: Tensor, batch: Batch) -> T:
        hidden, targets = self._ops.pick(hidden, batch["order"], batch["targets"])
        trained = [getattr(*slot) for slot in self._trained_in_head]
        return operation(hidden, targets, head, trained, self._config.vocab_size)

    def _run(self, batch: Batch, cache: Cache | None) -> Tensor:
        # With a mask present, transformers does not read the positions back to look for packing.
        arguments = plain_arguments(self._model, batch["tokens"].long())
        if not self._capabilities.why_unpacked:
            arguments["position_ids"] = (
                batch[POSITIONS].transpose(0, 1) if POSITIONS in batch else batch["positions"]
            ).long()
        kernel, packing = self._ops.kernel, Packing(batch["segments"], self._ops.recurrence)
        if cache:
            cache.begin(batch["segments"], self._ops.recurrence)
            kernel, packing = cache.attend, Packing(batch["segments"], cache.recur, cache.with_earlier)
        if self._capabilities.is_hybrid:
            arguments["seq_idx"] = packing
        vision = self._capabilities.vision if FEATURES in batch else None
        layers = vision.ahead if vision else "none"
        ahead = (batch[AHEAD] if layers in kinds else 0 for kinds in (["all"], ["all", "windowed"]))
        images = showing(self._model, vision, batch, self._ops) if vision else nullcontext()
        with images, attention.packed(batch["segments"], kernel, *ahead), self._noisy(batch):
            if has_head(self._model):
                return backbone_of(self._model)(**arguments)[0]
            return self._model(**arguments).logits

    def _noisy(self, batch: Batch) -> AbstractContextManager[Any]:
        """NEFTune. Its size follows each example's own length, so packing does not change it."""
        if not (alpha := self._noise_alpha):
            return nullcontext()

        def add_noise(module: nn.Module, args: Any, embedded: Tensor) -> Tensor:
            lengths = self.sum_by_example(torch.ones_like(batch["shares"]), batch)
            sizes = alpha * (lengths * embedded.shape[-1]).rsqrt()[..., None]
            return embedded + ((2 * torch.rand_like(embedded, dtype=torch.float32) - 1) * sizes).to(embedded.dtype)

        return self._model.get_input_embeddings().register_forward_hook(add_noise)

    def _logits(self, hidden: Tensor) -> Tensor:
        if self._capabilities.why_whole_logits:
            return hidden.clone()
        return self._finish(self._model.get_output_embeddings()(hidden))

    def _logits_without_dropout(self, hidden: Tensor) -> Tensor:
        """They may be formed twice, and an adapter on the output layer would draw two masks."""
        head = self._model.get_output_embeddings()
        was_training = head.training
        head.eval()
        logits = self._logits(hidden)
        head.train(was_training)
        return logits

    def _finish(self, logits: Tensor) -> Tensor:
        return finished(logits, self._config)


def _tempered(head: Head, temperature: float) -> Head:
    return head if temperature == 1 else lambda hidden: head(hidden).float() / temperature


def plain_arguments(model: Any, tokens: Tensor) -> dict[str, Any]:
    arguments = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False}
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        arguments["output_router_logits"] = False  # or it works out a balancing loss of its own
    return arguments
