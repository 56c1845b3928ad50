"""An objective from outside the package trains on every backend, and a backend runs any function of a batch."""

from pathlib import Path

import pytest
import torch

import xlatune
from tests.objectives import weighted
from tests.support import oracle, runs
from tests.support.children import train
from xlatune.objectives.sft import SFT
from xlatune.training.launch import run_task


def log_probs_of(model, ids, labels):
    is_trained = labels[0, 1:] != -100
    targets = ids[0, 1:][is_trained]
    return model(input_ids=ids).logits[0, :-1][is_trained].log_softmax(-1)[range(len(targets)), targets], targets


def weighted_mean(model, examples, of=torch.neg):
    log_probs, targets = map(torch.cat, zip(*(log_probs_of(model, *example) for example in examples), strict=True))
    return (weighted.weight_of(targets) * of(log_probs)).sum() / weighted.weight_of(targets).sum()


def train_weighted(settings):
    xlatune.train(xlatune.SFTConfig(**settings), objective=weighted.Weighted())


def test_the_new_objective_is_short():
    assert len(Path(weighted.__file__).read_text().splitlines()) < 40


@pytest.mark.parametrize(
    ("backend", "devices", "batch_shards", "changes"),
    [
        ("xla", 4, 4, {}),
        ("xla", 4, 2, {"mesh": "fsdp=2,context=2", "gradient_accumulation_steps": 2, "use_peft": True}),
        ("xla", 1, 1, {"xla_strategy": "classic"}),
        ("cpu", 2, 2, {}),
        ("cpu", 2, 2, {"gradient_accumulation_steps": 2, "use_peft": True}),
    ],
)
@pytest.mark.slow(but=["cpu-2-2-changes3"])
def test_a_new_objective_trains_to_its_oracles_curve(
    xla, classic, cpu, settings, chat_files, tiny_model, backend, devices, batch_shards, changes
):
    (held_out_file, held_out), records = chat_files["held_out"], chat_files["few"][1]
    given = settings(batch_shards, "few", adam_epsilon=1e-5, eval_dataset_name=held_out_file, **changes)
    processes = classic if "xla_strategy" in changes else {"xla": xla, "cpu": cpu}[backend](devices)
    processes.call(train_weighted, given | {"backend": backend, "num_devices": devices})

    output = given["output_dir"]
    runs.assert_matches_oracle(output, oracle.train(given, records, loss_of=weighted_mean))
    if not changes.get("use_peft"):  # an adapter this small stays whole on XLA
        assert runs.pieces(output, "mlp") == {devices}
    with torch.no_grad():
        first = weighted_mean(oracle.load(tiny_model), oracle.labelled(tiny_model, records), torch.exp)
        result, examples = oracle.load_output(output, tiny_model), list(oracle.labelled(tiny_model, held_out))
        last = [weighted_mean(result, examples, of).item() for of in (torch.neg, torch.exp)]
    assert runs.column(output, "probability")[0] == pytest.approx(first.item(), rel=1e-4)
    assert runs.column(output, "eval_loss") + runs.column(output, "eval_probability") == pytest.approx(last, rel=1e-4)


def test_the_objective_is_part_of_a_runs_identity(settings):
    given = settings(backend="cpu", max_steps=1)
    train_weighted(given)
    with pytest.raises(xlatune.UserError, match="the objective was 'Weighted' and is now 'sft'"):
        train(given)


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (SFT, "must be an instance"),
        (type("Clashing", (SFT,), {"metrics": ("step",)})(), "use of its own for the name step"),
        (type("Silent", (SFT,), {"metrics": ("accuracy",)})(), r"Silent: .*'accuracy'\), and gave loss \[\]"),
    ],
)
def test_a_faulty_objective_is_told_its_fault(settings, objective, message):
    with pytest.raises(xlatune.UserError, match=message):
        xlatune.train(xlatune.SFTConfig(**settings(backend="cpu")), objective=objective)


def _targets_and_log_probs(model, batch):
    log_probs = model.log_probs(model.hidden(batch), batch)
    by_example = model.sum_by_example(model.by_token(log_probs, batch), batch)
    at_starts = torch.where((batch["positions"] == 0) & (batch["segments"] > 0), by_example, 0.0)
    return {"targets": batch["targets"], "log_probs": log_probs, "by_example": at_starts, "sum": log_probs.sum()}


def _inferred(backend, config):
    """Pairs of a target and its log-probability, the examples' sums, and the sum over all, as each process has them."""
    from xlatune.training.inputs import RunInputs
    from xlatune.training.setup import Placement, set_up
    from xlatune.training.trained import load_trained

    setup = set_up(config, Placement.of(backend), RunInputs())
    engine, data = load_trained(backend, setup, None), setup.data.train
    batches = (engine.put(data, numbers, engine.job.train_shape, {}) for numbers in engine.scorer.micro_batches(data))
    results = backend.infer("log_probs", _targets_and_log_probs, batches)
    kept = [[one[name][one["targets"] >= 0].tolist() for name in ("targets", "log_probs")] for one in results]
    pairs = [pair for one in kept for pair in zip(*one, strict=True)]
    sums = [value for one in results for value in one["by_example"].flatten().tolist() if value]
    return backend.process_group.gather((pairs, sums, sum(one["sum"].item() for one in results)))


def infer(settings):
    return run_task(xlatune.SFTConfig(**settings, per_device_eval_batch_size=1), _inferred)


@pytest.mark.parametrize("backend", ["xla", "cpu"])
def test_a_backend_returns_the_arrays_of_a_forward_only_function(xla, cpu, settings, chat_files, tiny_model, backend):
    if backend == "xla":
        found = xla(4).call(infer, xla(4).settings(settings(2, "few", mesh="fsdp=2,context=2")))
    else:
        found = cpu(2).call(infer, settings(2, "few", backend="cpu"))[0]
    model, examples = oracle.load(tiny_model), oracle.labelled(tiny_model, chat_files["few"][1])
    with torch.no_grad():
        each = [log_probs_of(model, *one) for one in examples]
    log_probs, targets = map(torch.cat, zip(*each, strict=True))
    by_example = sorted(own.sum().item() for own, _ in each)
    assert sorted(value for _, sums, _ in found for value in sums) == pytest.approx(by_example, rel=1e-5)
    pairs = sorted(pair for own, *_ in found for pair in map(tuple, own))
    expected = sorted(zip(targets.tolist(), log_probs.tolist(), strict=True))
    torch.testing.assert_close(torch.tensor(pairs), torch.tensor(expected), atol=1e-4, rtol=0)
    assert [total for *_, total in found] == pytest.approx([log_probs.sum().item()] * len(found), rel=1e-5)
