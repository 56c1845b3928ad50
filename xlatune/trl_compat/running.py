"""What a callback gets as `model`: transformers' `generate`, on the weights as they are on the training devices."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Self

import torch
from torch import Tensor

from xlatune.errors import UserError
from xlatune.generation.sampling import Sampling
from xlatune.training.engine import Engine
from xlatune.utils.seeds import derive_seed

# With what transformers takes where nobody has set one.
_HONOURED = {
    "max_new_tokens": None,
    "max_length": None,
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "num_return_sequences": 1,
    "pad_token_id": None,
}
_IDLE = ("bos_token_id", "cache_implementation", "disable_compile", "synced_gpus", "token_type_ids", "use_cache")
_LIMITED = {"num_beams": 1, "min_length": 0, "min_new_tokens": 0, "no_repeat_ngram_size": 0}
_USUAL_NEW_TOKENS = 20


class _Missing(UserError, AttributeError):
    """So that `hasattr(model, "module")` gets its answer."""


class Absent:
    """The caller's objects are not the ones that are being trained, and must not pass for them."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        raise _Missing(
            f"A callback uses {self._name}.{attribute}, but during a run that lives in shards on the devices. "
            "Call model.generate, read the checkpoint in on_save, or use trainer.model afterwards."
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward


class RunningModel(Absent):
    device, training = torch.device("cpu"), True  # the device is where a prompt should be

    def __init__(self, engine: Engine) -> None:
        super().__init__("model")
        self._engine, self._calls = engine, Counter[int]()  # by step
        self.config, self.dtype = engine.meta_model.files.config(), engine.backend.dtype
        self.generation_config = engine.meta_model.files.generation_config(self.config)

    def train(self, mode: bool = True) -> Self:
        """A step always has dropout, and `generate` never."""
        self.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def generate(self, inputs: Any = None, generation_config: Any = None, **given: Any) -> Tensor:
        """Each prompt with its answer, padded on the right."""
        inputs, mask = given.pop("input_ids", inputs), given.pop("attention_mask", None)
        if not isinstance(inputs, Tensor) or inputs.dim() != 2:
            raise UserError('model.generate takes a batch of input_ids, as a tokenizer gives with return_tensors="pt".')
        options = self._options(generation_config, given)
        copies = options["num_return_sequences"]
        kept = torch.ones_like(inputs) if mask is None else mask
        prompts = [row[own.bool()].tolist() for row, own in zip(inputs, kept, strict=True) for _ in range(copies)]
        sampling = self._sampling(options, inputs.shape[1])
        answers = self._exchange([prompts, asdict(sampling)])
        assert answers is not None
        stops = sampling.stop_tokens or self._engine.stop_tokens or [0]
        pad, longest = stops[0] if options["pad_token_id"] is None else options["pad_token_id"], max(map(len, answers))
        padded = inputs.new_tensor([answer + [pad] * (longest - len(answer)) for answer in answers])
        return torch.cat([inputs.repeat_interleave(copies, 0), padded], 1)

    def _options(self, generation_config: Any, given: dict[str, Any]) -> dict[str, Any]:
        options = dict(_HONOURED)
        for config in filter(None, (self.generation_config, generation_config)):
            options |= {name: value for name in _HONOURED if (value := getattr(config, name, None)) is not None}
        for name in ("eos_token_id", *_LIMITED):  # the run knows the model's own stop tokens better than its files
            options[name] = getattr(generation_config, name, None)
        options |= {"max_new_tokens": None} if given.get("max_length") else {}
        options |= {name: value for name, value in given.items() if value is not None and name not in _IDLE}
        refused = [
            name
            for name, value in options.items()
            if name not in (*_HONOURED, "eos_token_id")
            and not (value is None or (isinstance(value, int | float) and value == _LIMITED.get(name, False)))
        ]
        if refused:
            raise UserError(
                f"During a run, model.generate cannot honour {', '.join(refused)}. It is greedy, or samples by "
                "temperature, top_k, top_p, min_p and repetition_penalty. For the rest, use trainer.model afterwards."
            )
        return options

    def _sampling(self, options: dict[str, Any], width: int) -> Sampling:
        most, stops = options["max_new_tokens"], options["eos_token_id"]
        if most is None and options["max_length"] and options["max_length"] <= width:
            raise UserError(f"The prompt has {width} tokens, which fill max_length. Give generate max_new_tokens.")
        if most is None:
            most = options["max_length"] - width if options["max_length"] else _USUAL_NEW_TOKENS
        self._calls[self._engine.step] += 1
        drawing = {name: options[name] for name in ("temperature", "top_k", "top_p", "min_p") if options["do_sample"]}
        return Sampling(
            most,
            None if stops is None else tuple(torch.as_tensor(stops).flatten().tolist()),
            repetition_penalty=options["repetition_penalty"],
            seed=derive_seed(self._engine.config.seed, "callback", self._calls[self._engine.step]),
            **drawing,
        )

    def serve_the_others(self) -> None:
        """After each event. A callback often generates in the first process alone, and the shards lie in all."""
        while self._exchange(None) is not None:
            pass

    def _exchange(self, request: Sequence[Any] | None) -> list[list[int]] | None:
        """Answers every process's request. Returns this one's answers, or None if nobody has asked."""
        own = request and json.dumps(request)
        answers: dict[Any, Any] = {}
        for asked in dict.fromkeys(filter(None, self._engine.backend.process_group.gather(own))):
            prompts, sampling = json.loads(str(asked))
            stops = sampling.pop("stop_tokens")
            answers[asked] = self._engine.sample(prompts, Sampling(stop_tokens=stops and tuple(stops), **sampling))
        return answers.get(own, []) if answers else None
