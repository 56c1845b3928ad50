"""What the next-token objective does beside its loss: the accuracy, and NEFTune's noise."""

import math

import pytest
import torch

from tests.support import oracle, runs
from tests.support.children import train, train_until
from xlatune import SFT, SFTConfig
from xlatune import train as train_with
from xlatune.model.attention import packed as attention
from xlatune.model.forward import Call, Forward
from xlatune.model.loading.files import ModelFiles
from xlatune.model.meta_model import MetaModel
from xlatune.model.ops import DeviceOps


@pytest.fixture(scope="module")
def learned(settings):
    """A random model gets no token right."""
    return train(settings(backend="cpu", max_steps=8, learning_rate=1e-2)).output_dir


def test_a_steps_accuracy_is_the_share_of_its_trained_tokens_that_are_the_most_likely(
    settings, xla, cpu, chat_files, learned
):
    shared = {"data": "few", "model_name_or_path": learned, "gradient_accumulation_steps": 2, "max_steps": 1}
    wanted = oracle.saved_scores(learned, None, chat_files["few"][1])["mean_token_accuracy"]
    assert 0.05 < wanted < 0.95
    for output in (xla(4).train(settings(4, **shared)), cpu(2).train(settings(2, **shared))):
        assert runs.column(output, "mean_token_accuracy") == pytest.approx([wanted], abs=1e-6)


@pytest.mark.slow
def test_a_line_that_spans_a_stop_has_the_accuracy_of_all_its_steps(settings, learned):
    shared = {"model_name_or_path": learned, "backend": "cpu", "max_steps": 4}
    each = runs.column(train(settings(**shared)).output_dir, "mean_token_accuracy")
    train_until(given := settings(logging_steps=4, **shared), 2)
    assert runs.column(train(given).output_dir, "mean_token_accuracy") == pytest.approx([sum(each) / 4])


class Doubled(SFT):
    def sums(self, model, batch):
        return {"loss": 2 * model.cross_entropy(model.hidden(batch), batch)}


def test_a_subclass_that_knows_nothing_of_the_accuracy_trains_without_it(settings):
    (line,) = train_with(SFTConfig(**settings(backend="cpu", max_steps=1)), objective=Doubled()).log_history
    assert "loss" in line and "mean_token_accuracy" not in line


def test_the_noise_is_uniform_within_alpha_over_the_root_of_each_examples_size(tiny_model):
    config = SFTConfig(output_dir="unused", model_name_or_path=tiny_model, neftune_noise_alpha=5)
    meta_model = MetaModel(config, ModelFiles(config), torch.float32)
    for weight in meta_model.weights:
        weight.put(torch.nn.Parameter(meta_model.read(weight).clone()))
    seen, model = [], meta_model.language_model()
    meta_model.layers[0].register_forward_pre_hook(lambda layer, args: seen.append(args[0][0]))
    segments = torch.tensor([[1] * 16 + [2] * 100])
    batch = {"tokens": segments, "positions": segments, "segments": segments, "shares": segments.float()}
    for is_training in (True, False):
        model.train(is_training)(Call(Forward.hidden, batch, DeviceOps(attention.plain)))
    assert seen[1].equal(meta_model.base.get_input_embeddings().weight[segments[0]])
    for noise in (seen[0] - seen[1]).split([16, 100]):
        size = 5 / math.sqrt(noise.numel())
        assert (noise.abs().max().item(), noise.std().item()) == pytest.approx((size, size / math.sqrt(3)), rel=0.04)


@pytest.mark.slow
def test_on_xla_the_noise_costs_the_loss_what_it_does_in_transformers(settings, xla, chat_files):
    from transformers.integrations.neftune import activate_neftune

    records = chat_files["few"][1]
    given = settings(
        4, "few", neftune_noise_alpha=30, learning_rate=0, max_steps=8, eval_dataset_name=chat_files["few"][0]
    )
    given["model_name_or_path"] = base = train(
        settings(8, "few", backend="cpu", per_device_train_batch_size=8, max_steps=25, learning_rate=5e-3)
    ).output_dir
    output, model = xla(4).train(given), oracle.load(base)
    examples, losses = list(oracle.labelled(base, records)), runs.column(output)
    with torch.no_grad():
        clean = oracle.mean_loss(model, examples).item()
        activate_neftune(model.train(), 30)
        noisy = sum(oracle.mean_loss(model, examples).item() for _ in range(8)) / 8
    assert len(set(losses)) == 8 and runs.column(output, "eval_loss") == pytest.approx([clean], abs=1e-4)
    assert noisy > clean + 0.1 and sum(losses) / 8 - clean == pytest.approx(noisy - clean, rel=0.2)
