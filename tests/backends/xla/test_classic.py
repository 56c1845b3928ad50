import base64
import os
import re
import time
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load, save

from tests.support import oracle, runs, tiny
from tests.support.children import Ranks
from xlatune import SFTConfig, UserError
from xlatune.backends.choose import Choice
from xlatune.backends.xla.runtime import environment
from xlatune.distributed import external
from xlatune.distributed.rank import launcher_variables
from xlatune.training.inputs import RunInputs
from xlatune.training.launch import _in_this_rank


@pytest.mark.slow(but=["changes0"])
@pytest.mark.parametrize("changes", [{}, {"use_peft": True, "gradient_accumulation_steps": 2}])
def test_one_replica_matches_transformers(classic, settings, chat_files, tiny_model, changes):
    path, held_out = chat_files["held_out"]
    given = settings(
        1, "few", xla_strategy="classic", adam_epsilon=1e-5, max_steps=10, eval_dataset_name=path, **changes
    )
    output = classic.train(given)
    runs.assert_matches_oracle(output, oracle.train(given, chat_files["few"][1]))
    assert runs.column(output, "eval_loss") == pytest.approx(
        [oracle.saved_loss(output, tiny_model, held_out)], abs=1e-4
    )
    assert runs.facts(output)["cpu_fallbacks"] == 0
    assert runs.facts(output)["compilations"] <= 7  # in a new process, with any number of steps


def test_it_is_refused_once_spmd_is_on(xla, settings):
    xla(1).train(settings())
    with pytest.raises(UserError, match="once SPMD is on"):
        xla(1).train(settings(xla_strategy="classic"))


def train_as_a_replica(settings):
    """A CPU's replicas never meet in a collective. So each is traced as for a chip, and then carried by the hosts."""
    os.environ.pop("USE_TORCH_XLA", None)
    with external.joined(launcher_variables(os.environ)) as rank, ExitStack() as patches:
        environment.prepare(None, 1, True)
        import torch_xla
        import torch_xla.core.xla_model as xm

        group, traced = rank.process_group().for_another_thread("collectives"), []

        def carry(name, place, combine):
            real = getattr(xm, name)

            def carried(*args, **named):
                graph = real(*args, **named | {"groups": [[0, 1]], "pin_layout": False})
                text = torch_xla._XLAC._get_xla_tensors_hlo([graph])
                traced.extend(re.findall(r"= \(?\w+\[([\d,]*)\].* (all-gather|reduce-scatter)\(", text))
                each = group.gather(base64.b64encode(save({"": args[place].detach().cpu().contiguous()})).decode())
                return combine([load(base64.b64decode(one))[""] for one in each], **named).to(graph.device)

            patches.enter_context(patch.object(xm, name, carried))

        carry("all_gather", 0, lambda parts, **_: torch.cat(parts))
        carry("all_reduce", 1, lambda parts, **_: sum(parts))
        carry("reduce_scatter", 1, lambda parts, scale, **_: (sum(parts) * scale).chunk(2)[rank.index].clone())
        patches.enter_context(
            patch.multiple(torch_xla.runtime, world_size=lambda: 2, global_ordinal=lambda: rank.index)
        )
        patches.enter_context(patch.object(torch_xla.runtime, "global_runtime_device_count", lambda: 2))
        _in_this_rank(
            rank, SFTConfig(**settings).with_model(), Choice("xla", "a test", 2, None), time.time(), RunInputs()
        )
    return set(traced)


@pytest.fixture(scope="module")
def replicas():
    ranks = Ranks(2)
    yield ranks
    ranks.close()


@pytest.mark.parametrize("changes", [{}, {"use_peft": True, "gradient_accumulation_steps": 2}])
@pytest.mark.slow
def test_two_replicas_hold_half_each_and_match_transformers(replicas, settings, chat_files, tmp_path, changes):
    shared = {"model_name_or_path": tiny.model(tmp_path, num_hidden_layers=1), "adam_epsilon": 1e-5, "max_steps": 2}
    given = settings(2, "few", backend="xla", xla_strategy="classic", **shared, **changes)
    traced, _ = replicas.call(train_as_a_replica, given)
    runs.assert_matches_oracle(given["output_dir"], oracle.train(given, chat_files["few"][1]))
    up, half_of_trained = "256,128", "128,16" if changes else "128,128"  # an MLP's matrix, or its adapter's second
    assert {(up, "all-gather"), (half_of_trained, "reduce-scatter")} <= traced
