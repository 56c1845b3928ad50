"""Find the tokens that a model has rows for, but never learned."""

from collections.abc import Sequence

import torch
from torch import Tensor

from xlatune.model.loading.empty import empty_model
from xlatune.model.loading.files import ModelFiles

# Distances, in units of a row's median distance from the mean row. Rows that no gradient told apart lie within
# 0.03 of each other (SmolLM2-135M). Chat tokens that were tuned lie 0.11 or more from the next row, though only
# 0.07 from the mean (Granite 3.1).
_SAME_ROW, _SAME_AS_MEAN = 0.06, 0.02
_AT_A_TIME = 4096  # rows


def untrained_tokens(files: ModelFiles, tokens: Sequence[int]) -> list[int]:
    """Those of `tokens` that are blank in the embedding or in the output layer."""
    model = empty_model(files, torch.float32)
    ends = (model.get_input_embeddings(), None if files.head else model.get_output_embeddings())
    stored, found, seen = files.tensors(model), set(), set()
    for path, layer in model.named_modules():
        name = f"{path}.weight"
        if layer in ends and name in stored and layer.weight not in seen:
            seen.add(layer.weight)
            if (table := stored.read(name)).shape == layer.weight.shape:  # the blueprint refuses any other
                found.update(blank_rows(table, [token for token in tokens if token < len(table)]))
    return sorted(found)


def blank_rows(table: Tensor, tokens: Sequence[int]) -> list[int]:
    """Those that are nearly zero, nearly another row, or nearly the mean, where resizing puts a new one."""
    parts, ids = table.split(_AT_A_TIME), torch.tensor(tokens, dtype=torch.long)
    mean = torch.stack([part.float().sum(0) for part in parts]).sum(0) / len(table)
    rows = table[ids].float()
    spreads, nearest = [], rows.norm(dim=1)
    for number, part in enumerate(parts):
        centred = part.float() - mean
        spreads.append(centred.norm(dim=1))
        is_itself = ids[:, None] == number * _AT_A_TIME + torch.arange(len(part))
        nearest = nearest.minimum(torch.cdist(rows - mean, centred).masked_fill(is_itself, torch.inf).amin(1))
    unit = torch.cat(spreads).median()
    return ids[(nearest <= _SAME_ROW * unit) | ((rows - mean).norm(dim=1) <= _SAME_AS_MEAN * unit)].tolist()
