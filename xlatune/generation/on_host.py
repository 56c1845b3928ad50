"""An answer from a plain transformers model. It keeps its own cache; tokens and the end are chosen as on a device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from xlatune.generation.generator import OnToken
from xlatune.generation.sampling import Sampling

Ends = Callable[[list[int], list[int], Sampling], bool]


def generate_with(
    model: Any, prompt: list[int], number: int, sampling: Sampling, ends: Ends, on_token: OnToken
) -> list[int]:
    answer: list[int] = []

    def choose(tokens: Tensor, scores: Tensor) -> Tensor:
        answer.append(sampling.choose(scores[0].cpu(), prompt + answer, number))
        on_token(number, answer[-1])
        return torch.full_like(scores, -torch.inf).index_fill(1, tokens.new_tensor(answer[-1:]), 0)

    def has_ended(tokens: Tensor, scores: Tensor, **_: Any) -> Tensor:
        return torch.tensor([ends(prompt, answer, sampling)], device=tokens.device)

    tokens = torch.tensor([prompt], device=model.device)
    model.generate(
        input_ids=tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=sampling.max_new_tokens,
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        eos_token_id=list(sampling.stop_tokens or ()) or None,
        logits_processor=LogitsProcessorList([choose]),
        stopping_criteria=StoppingCriteriaList([has_ended]),
    )
    return answer
