"""Which teachers serve, and how the others are refused."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

from tests.distillation import job
from tests.evaluation.conftest import distinct, printed
from tests.support import oracle, runs, tiny
from tests.support.children import train
from xlatune import UserError

CPU = {"backend": "cpu"}


@pytest.mark.slow(but=["gemma2"])
@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe", "granite", "cohere", "phi"])
def test_a_family_with_its_own_logits(distill, cpu, tmp_path, family):
    own = {
        "gemma2": {"final_logit_softcapping": 2.0},
        "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
        "granite": {"logits_scaling": 3.0},
        "phi": {"head_dim": 48},
    }
    settings = distill(teacher_model_name_or_path=job.teacher(tmp_path, family, **own.get(family, {})), max_steps=1)
    runs.assert_matches_oracle(cpu(1).train(settings), job.by_definition(settings))


@pytest.mark.slow(but=["layers"])
@pytest.mark.parametrize("targets", ["layers", "output layer"])
def test_a_run_with_an_adapter(distill, settings, teacher, cpu, targets):
    own = {"lora_target_modules": ["q_proj", "lm_head"]} if targets != "layers" else {}
    tuned = cpu(1).train(settings(model_name_or_path=teacher, use_peft=True, learning_rate=3e-2, **own))
    given = distill(teacher_model_name_or_path=tuned, max_steps=1)
    runs.assert_matches_oracle(cpu(1).train(given), job.by_definition(given, oracle.load_output(tuned, teacher)))


@pytest.mark.slow(but=["1"])
@pytest.mark.parametrize("devices", [1, 2])
def test_a_teacher_published_in_16_bits_computes_in_32(distill, teacher, cpu, tmp_path, devices):
    model, curves = oracle.load(teacher).bfloat16(), []
    for dtype in (torch.bfloat16, torch.float32):
        shutil.copytree(teacher, folder := tmp_path / str(dtype))
        model.to(dtype).save_pretrained(folder)
        given = distill(devices=devices, teacher_model_name_or_path=str(folder), lmbda=0.5, max_steps=2)
        curves.append(runs.column(cpu(devices).train(given)))
    assert curves[0] == curves[1]


def test_a_teacher_in_4_bits_is_the_one_that_bitsandbytes_rounds(distill, teacher, cpu):
    from bitsandbytes import functional

    rounded, settings = oracle.load(teacher), distill(teacher_load_in_4bit=True, max_steps=1)
    for layer in rounded.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = functional.dequantize_4bit(*functional.quantize_4bit(layer.weight, quant_type="nf4"))
    wanted, plain = (job.by_definition(settings, one)[0][0] for one in (rounded, None))
    assert abs(runs.column(cpu(1).train(settings))[0] - wanted) < abs(plain - wanted) / 10


def test_the_student_learns_to_stop_where_the_teacher_does(distill, cpu, tmp_path):
    words = tiny.tokenizer()
    GenerationConfig(eos_token_id=[words.eos_token_id, 0]).save_pretrained(teacher := job.teacher(tmp_path))
    output = cpu(1).train(distill(teacher_model_name_or_path=teacher, max_steps=1))
    assert {*json.loads(Path(output, "generation_config.json").read_text())["eos_token_id"]} == {0, words.eos_token_id}


def test_another_template_is_refused_with_the_flag_that_reconciles_it(distill, tmp_path):
    teacher = job.teacher(tmp_path, words=tiny.tokenizer(tiny.LATE_SYSTEM_TEMPLATE))
    settings = distill(distinct(0, 8), teacher_model_name_or_path=teacher, lmbda=1, max_steps=1, **CPU)
    with pytest.raises(UserError, match=f"--chat_template_path {teacher}$"):
        train(settings)
    output = train(settings | {"chat_template_path": teacher}).output_dir
    turns = job.CHATS[0]["messages"][:2]
    assert (
        len(
            {AutoTokenizer.from_pretrained(one).apply_chat_template(turns, tokenize=False) for one in (output, teacher)}
        )
        == 1
    )


def test_another_tokenizer_is_refused_with_two_commands_that_work(distill, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    teacher = job.teacher(tmp_path / "a teacher", words=tiny.tokenizer(specials=("<a>", tiny.START, tiny.END)))
    with pytest.raises(UserError, match="another tokenizer") as refused:
        train(settings := distill(teacher_model_name_or_path=teacher, **CPU))
    generate, sft = (shlex.split(line)[1:] for line in str(refused.value).splitlines()[1:])
    printed(*generate, "--backend=cpu", "--max_new_tokens=6")
    answers = [json.loads(line) for line in Path(generate[-1]).read_text().splitlines()]
    for line in answers:  # a random teacher never stops by itself
        line["answers"][0]["finish_reason"] = "stop"
    tiny.write_jsonl(Path(generate[-1]), answers)
    printed(*sft, "--backend=cpu", "--max_steps=1")
    assert runs.facts(settings["output_dir"])["finished"] and len(answers) == len(job.CHATS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher_model_name_or_path": None}, "needs a teacher"),
        ({"teacher_model_name_or_path": "./nowhere"}, "The teacher cannot be loaded"),
        ({"beta": 2}, "from 0 to 1"),
        ({"lmbda": 1, "label_loss_weight": 1}, "answers are not read"),
        ({"lmbda": 0.5, "records": [{"text": "red cat"}] * 8}, "no prompts"),
        ({"lmbda": 1, "records": [{"text": "red cat"}] * 8}, "can mean two things"),
        ({"records": [{"prompt": "red cat"}] * 8}, "For prompts alone, set lmbda=1"),
        ({"seq_kd": True}, "xlatune generate"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(distill, changes, message):
    with pytest.raises(UserError, match=message):
        train(settings := distill(**CPU | changes))
    assert not list(Path(settings["output_dir"]).glob("*"))
