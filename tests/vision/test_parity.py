"""Packed examples with images have the loss and every gradient of plain transformers on one example at a time."""

from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from safetensors.torch import load_file
from transformers import Idefics3Model

from tests.backends.xla import inside
from tests.checkpoint.test_resume import result_bytes
from tests.support import images, oracle, runs
from tests.support.children import train, train_until
from tests.support.kills import kill_and_resume
from xlatune import SFTConfig, UserError
from xlatune.training.launch import run_task

EVERYTHING = {"train_projector": True, "train_vision_tower": True}
ON_XLA = {
    "smolvlm": {"max_steps": 2},
    "gemma3": {"gradient_checkpointing": False, "attention_kernel": "splash"},
    "gemma4": {},
    "gemma4-large": {},
    "qwen3-vl": {"attention_kernel": "splash"},
    "qwen3.5": {"mesh": "fsdp=2,context=2", "per_device_train_batch_size": 2},
    "qwen2.5-vl": {},
    "llava": {},
}


@pytest.mark.parametrize("name", ON_XLA)
@pytest.mark.slow(but=["smolvlm"])
def test_every_gradient_matches_transformers(xla, cpu, seeing, pictured, name):
    on_xla = seeing(name, 4, **EVERYTHING | ON_XLA[name])
    watching = xla(4).submit(inside.with_tpu_lowering, inside.watch, xla(4).settings(on_xla))
    wanted = images.trained(on_xla, pictured[1])
    on_cpu = cpu(2).train(seeing(name, 2, max_steps=on_xla["max_steps"], **EVERYTHING))
    tolerance = 2e-4 if name == "qwen3.5" else 1e-4  # the gradient of its decay is a sum that nearly cancels
    images.assert_matches(on_cpu, wanted, tolerance)
    seen = watching.result()
    images.assert_matches(on_xla["output_dir"], wanted, tolerance)
    facts = runs.facts(on_xla["output_dir"])
    assert facts["data_summary"]["train"]["sequences"] < len(pictured[1])
    assert (facts["graphs"], seen["fallbacks"], len(set(seen["compilations"][1:]))) == (["train"], [], 1)
    assert name != "smolvlm" or facts["looped_layers"] >= 4  # the tower's too
    assert all(shard * 4 == whole for whole, shard in seen["sizes"].values() if whole >= 2**15)


@pytest.mark.slow(but=["gemma3-changes1-adapter1"])
@pytest.mark.parametrize(
    ("name", "changes", "adapter"),
    [
        ("qwen3-vl", {}, {"exclude_modules": r".*visual.*"}),
        (
            "gemma3",
            {"train_projector": True},
            {"exclude_modules": ".*(vision_tower|projector).*", "modules_to_save": ["multi_modal_projector"]},
        ),
        ("smolvlm", {"train_vision_tower": True}, {"exclude_modules": r".*connector.*"}),
    ],
)
def test_an_adapter_covers_what_the_settings_say(cpu, seeing, pictured, name, changes, adapter):
    given = seeing(name, 2, use_peft=True, max_steps=2, **changes)
    images.assert_matches(cpu(2).train(given), images.trained(given, pictured[1], **adapter))


def in_4bit(folder):
    """On a CPU, bitsandbytes' own layers misread rows that are no whole number of blocks, as a tower's are."""
    model = oracle.load(folder)
    for layer in model.base_model.modules():
        if isinstance(layer, torch.nn.Linear):
            rounded = dequantize_4bit(*quantize_4bit(layer.weight.data.view(-1, 64), blocksize=64, quant_type="nf4"))
            layer.weight.data = rounded.view_as(layer.weight)
    return model


def test_qlora_matches_on_xla(xla, seeing, pictured):
    given = seeing("smolvlm", 4, use_peft=True, load_in_4bit=True, max_steps=2)
    running, base = xla(4).submit(train, xla(4).settings(given)), in_4bit(given["model_name_or_path"])
    wanted = images.trained(given, pictured[1], base, exclude_modules=".*(vision_model|connector).*")
    images.assert_matches(running.result().output_dir, wanted)


@pytest.mark.slow
def test_the_other_strategies_match(xla, classic, seeing, pictured):
    wrapped = seeing("qwen3-vl", 4, xla_strategy="fsdpv2", **EVERYTHING)
    running = xla(4).submit(train, xla(4).settings(wrapped))
    output, wanted = (
        classic.train(seeing("qwen3-vl", xla_strategy="classic", **EVERYTHING)),
        images.trained(wrapped, pictured[1]),
    )
    images.assert_matches(output, wanted)
    images.assert_matches(running.result().output_dir, wanted)


def test_a_frozen_tower_keeps_nothing_and_does_not_change(cpu, seeing, miniature):
    given, needs_grad = seeing("smolvlm", gradient_checkpointing=False), []

    def note(module, args, output):
        if type(module).__name__ in ("Idefics3EncoderLayer", "Idefics3Connector") and module.training:
            needs_grad.append(output.requires_grad)

    with torch.nn.modules.module.register_module_forward_hook(note):
        output = cpu(1).train(given)
    before, after = (load_file(Path(folder, "model.safetensors")) for folder in (miniature("smolvlm"), output))
    changed = {name.split(".")[1] for name in before if not before[name].float().equal(after[name].float())}
    assert needs_grad and not any(needs_grad) and changed == {"text_model", "weight"}


def _losses_by_example(backend, config):
    from xlatune.training.inputs import RunInputs
    from xlatune.training.setup import Placement, set_up
    from xlatune.training.trained import load_trained

    setup = set_up(config, Placement.of(backend), RunInputs())
    return load_trained(backend, setup, None).log_probs(setup.data.as_read).tolist()


def losses_by_example(settings):
    return run_task(SFTConfig(**settings), _losses_by_example)


@pytest.mark.parametrize(("name", "backend"), [("qwen3-vl", "xla"), ("gemma3", "cpu"), ("qwen3.5", "cpu")])
def test_swapping_an_image_changes_its_own_example_alone(xla, seeing, tmp_path, name, backend):
    given = seeing(name, 4, dataset_name=images.chats(tmp_path)[0], backend=backend)
    score = (
        partial(xla(4).call, losses_by_example, xla(4).settings(given))
        if backend == "xla"
        else partial(losses_by_example, given)
    )
    before = score()
    images.noise(images.SIZES[3], 999).save(tmp_path / "3-0.png")
    assert [number for number, loss in enumerate(score()) if loss != before[number]] == [3]


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits_and_not_with_another_image(cpu, seeing, tmp_path):
    data = images.chats(tmp_path, counts=(1, 2, 0, 1) * 4)[0]
    shared = {"dataset_name": data, "backend": "cpu", "use_peft": True, "lora_dropout": 0.1, **EVERYTHING}
    shared |= {"per_device_train_batch_size": 1, "max_steps": 10, "save_steps": 2}
    given, unbroken = seeing("qwen3-vl", **shared), cpu(1).train(seeing("qwen3-vl", **shared))
    kill_and_resume(given, kills=2, seed=0)
    assert result_bytes(given["output_dir"]) == result_bytes(unbroken)
    assert runs.column(given["output_dir"]) == runs.column(unbroken)
    stopped = seeing("qwen3-vl", **shared)
    train_until(stopped, 2)
    images.noise(images.SIZES[0], 999).save(tmp_path / "0-0.png")
    with pytest.raises(UserError, match="data"):
        train(stopped)


def test_a_model_whose_own_pass_gives_something_else_is_refused(seeing):
    own = Idefics3Model.inputs_merger

    def doubling(self, image_hidden_states, **others):
        return own(self, image_hidden_states=2 * image_hidden_states, **others)

    refusal = pytest.raises(
        UserError, match="cannot show images to Idefics3.*do not give what each gives.*ignore_images"
    )
    with patch.object(Idefics3Model, "inputs_merger", doubling), refusal:
        train(seeing("smolvlm", backend="cpu"))


@pytest.mark.parametrize("name", ON_XLA)
@pytest.mark.slow(but=["qwen3-vl"])
def test_the_steps_check_shows_an_image_too(seeing, name):
    train(given := seeing(name, backend="cpu", check_step=True, use_peft=True, **EVERYTHING))
    (verdict,) = runs.facts(given["output_dir"])["step_checks"]
    assert verdict["fault"] is None and verdict["errors"]["gradient"] < 1e-3
