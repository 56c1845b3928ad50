"""The engine's gradient and update as two calls, and the state that it shares with the user's code."""

import pytest
import torch
from transformers import TrainerCallback

import xlatune
from tests.objectives.test_contract import log_probs_of
from tests.support import oracle
from xlatune.training.launch import run_task


class Squared(xlatune.SFT):
    metrics = xlatune.SFT.metrics

    def sums(self, model, batch):
        squares = model.log_probs(model.hidden(batch), batch).square().sum()
        return {"loss": squares, "mean_token_accuracy": squares.detach() * 0}


def _two_losses(backend, config):
    from xlatune.backends.contract import Job, Update
    from xlatune.data.collate import shape_of
    from xlatune.training.engine import Engine
    from xlatune.training.inputs import RunInputs
    from xlatune.training.setup import Placement, set_up

    setup = set_up(config, Placement.of(backend), RunInputs())
    data, shape = setup.data.train, shape_of(setup.data.train, config.per_device_train_batch_size)
    engine, update = Engine(backend, Job(config, setup.meta_model, setup.objective, shape)), Update(1, 1e-3, 100)
    engine.load()
    for loss in (None, Squared()):
        batches = [engine.put(data, numbers, shape, {}) for numbers in engine.scorer.micro_batches(data)]
        engine.forward_backward(batches, update, loss)
    (metrics,) = engine.read([engine.optim_step(update)])
    return metrics.loss, metrics.grad_norm, engine.log_probs(list(setup.data.as_read)).tolist()


def two_losses(settings):
    return run_task(xlatune.SFTConfig(**settings), _two_losses)


@pytest.mark.parametrize("backend", ["xla", "cpu"])
def test_the_gradients_of_two_losses_make_one_update(xla, settings, chat_files, tiny_model, backend):
    given = settings(4, "few", gradient_accumulation_steps=2, adam_epsilon=1e-5, max_grad_norm=0)
    found = (
        xla(4).call(two_losses, xla(4).settings(given)) if backend == "xla" else two_losses(given | {"backend": "cpu"})
    )
    model, examples = oracle.load(tiny_model), list(oracle.labelled(tiny_model, chat_files["few"][1]))
    log_probs = torch.cat([log_probs_of(model, *one)[0] for one in examples])
    (loss := (log_probs.square() - log_probs).sum() / 100).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf)
    torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-5, weight_decay=0).step()
    assert found[:2] == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    assert found[2] == pytest.approx([log_probs_of(model, *one)[0].sum().item() for one in examples], rel=2e-4)


def test_a_callbacks_draws_are_those_of_its_own_seed(settings, chat_files):
    drawn = []

    class Drawing(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            drawn.append(torch.rand(()).item())

    given = settings(backend="cpu", use_peft=True, lora_dropout=0.2, check_step=True)
    trainer = xlatune.SFTTrainer(args=xlatune.SFTConfig(**given), callbacks=[Drawing()])
    torch.manual_seed(5)
    trainer.train()
    torch.manual_seed(5)
    assert drawn == [torch.rand(()).item() for _ in range(3)]
