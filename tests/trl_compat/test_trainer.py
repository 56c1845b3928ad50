"""SFTTrainer, given what a TRL script gives it, against TRL's own."""

import contextlib
import dataclasses
import io
import json
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset, DatasetDict
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, BitsAndBytesConfig, EarlyStoppingCallback, TrainerCallback, TrainingArguments

from tests.gpu_backend.test_parity import in_4bit
from tests.support import oracle, runs, servers, tiny
from tests.support.children import Child, without_xla
from xlatune import SFTConfig, SFTTrainer, UserError
from xlatune.cli import main
from xlatune.config import trl_names

ON_CPU = {"use_cpu": True, "bf16": False, "logging_steps": 1, "learning_rate": 1e-3, "report_to": "none"}
TOKENS = torch.arange(20)[None]


def losses(trainer):
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def with_adapter(model):
    torch.manual_seed(0)
    return get_peft_model(
        model, LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", rank_pattern={"v_proj": 2})
    )


def load_with_adapter(name):
    return with_adapter(oracle.load(name))


@pytest.fixture(scope="module")
def with_trl():
    """with_trl(function, ...) is what the function makes of TRL's own trainer."""
    with without_xla() as process:
        yield lambda function, *args: process.submit(function, trl.SFTTrainer, *args).result(timeout=600)


def as_text(record):
    return " / ".join(turn["content"] for turn in record.get("turns") or record["messages"])


@pytest.mark.slow(but=["a PeftModel"])
@pytest.mark.parametrize(
    ("load", "settings", "given"),
    [
        pytest.param(str, {"weight_decay": 0.1, "warmup_steps": 3, "lr_scheduler_type": "cosine"}, {}, id="a name"),
        pytest.param(
            load_with_adapter,
            {"assistant_only_loss": True, "gradient_accumulation_steps": 2},
            {},
            id="a PeftModel",
        ),
        pytest.param(
            oracle.load,
            {"max_length": 20, "optim": "adafactor", "dataloader_drop_last": True},
            {"formatting_func": as_text},
            id="a loaded model",
        ),
    ],
)
def test_20_losses_and_the_model_afterwards_are_trls(with_trl, tiny_model, chat_files, tmp_path, load, settings, given):
    data = {
        name: Dataset.from_list(chat_files[part][1])
        for name, part in [("train_dataset", "many"), ("eval_dataset", "held_out")]
    }
    if given:  # TRL would read a column of messages, and pass the function's text by
        data = {name: table.rename_column("messages", "turns") for name, table in data.items()}
    theirs, _, their_logits = with_trl(twenty_steps, load, tiny_model, tmp_path / "trl", settings, data | given)
    ours, result, logits = twenty_steps(SFTTrainer, load, tiny_model, tmp_path / "ours", settings, data | given)
    assert len(ours) == 20
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert (result.global_step, result.training_loss) == (20, pytest.approx(sum(theirs) / 20, abs=1e-3))
    torch.testing.assert_close(torch.tensor(logits), torch.tensor(their_logits), atol=2e-2, rtol=0)


def twenty_steps(kind, load, name, output, settings, given):
    args = trl.SFTConfig(str(output), max_steps=20, train_sampling_strategy="sequential", **ON_CPU, **settings)
    trainer = kind(load(name), args, **given)
    result = trainer.train()
    model = trainer.model if kind is SFTTrainer else trainer.model.eval()
    assert model.generate(TOKENS, max_new_tokens=3, min_new_tokens=3).shape == (1, 23)
    return losses(trainer), result, model(TOKENS).logits.tolist()


def test_a_loaded_model_trains_from_its_own_weights_and_is_evaluated_before_and_after(tiny_model, chat_files, tmp_path):
    model, held_out = oracle.load(tiny_model), chat_files["held_out"][1]
    model.model.norm.weight.data *= 0.5
    examples = list(oracle.labelled(tiny_model, held_out))
    trainer = SFTTrainer(
        model,
        SFTConfig(str(tmp_path / "run"), max_steps=4, max_length=128, learning_rate=1e-2, dataloader_num_workers=2),
        train_dataset=chat_files["many"][1],
        eval_dataset=held_out,
        peft_config=LoraConfig(
            r=4, target_modules=["q_proj", "up_proj"], modules_to_save=["norm"], init_lora_weights="gaussian"
        ),
    )
    before = oracle.mean_loss(model, examples).item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(before, abs=1e-4)
    trainer.train()
    after = oracle.mean_loss(trainer.model, examples).item()
    assert after < before - 0.1
    assert trainer.evaluate(held_out, "test")["test_loss"] == pytest.approx(after, abs=1e-4)
    trainer.save_model(tmp_path / "copy")
    assert json.loads((tmp_path / "copy/adapter_config.json").read_text())["r"] == 4

    trainer.model, trainer.eval_dataset = trainer.model.merge_and_unload(), held_out[:5]
    trainer.model.model.norm.weight.data *= 0.5
    trainer.processing_class.model_max_length = 77
    changed = oracle.mean_loss(trainer.model, examples[:5]).item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(changed, abs=1e-4)
    trainer.save_model(tmp_path / "merged")
    assert oracle.saved_loss(tmp_path / "merged", None, held_out[:5]) == pytest.approx(changed, abs=1e-4)
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").model_max_length == 77


def test_what_a_script_does_around_its_trainer(tiny_model, chat_files, tmp_path):
    data = DatasetDict(train=Dataset.from_list(chat_files["few"][1]).rename_column("messages", "turns"))

    def build(**settings):
        args = trl.SFTConfig(str(tmp_path), max_steps=9, **ON_CPU)
        trainer = SFTTrainer(
            tiny_model, args, None, data, peft_config=LoraConfig(), formatting_func=as_text, **settings
        )
        trainer.args.max_steps = 3
        return trainer

    assert build(max_minutes=1e-6).train().global_step == 1
    trainer = build()
    trainer.model.print_trainable_parameters()  # looking at it must not make it another run
    result = trainer.train(resume_from_checkpoint=True)
    assert (result.global_step, trainer.state.log_history[-1]["train_loss"]) == (3, result.training_loss)
    torch.testing.assert_close(trainer.model(TOKENS).logits, oracle.load_output(tmp_path, tiny_model)(TOKENS).logits)
    trainer.save_metrics("train", result.metrics)
    trainer.save_state()
    assert json.loads((tmp_path / "train_results.json").read_text()) == result.metrics
    assert json.loads((tmp_path / "trainer_state.json").read_text())["global_step"] == 3

    build(overwrite_output_dir=True, learning_rate=1e-5).train()
    with pytest.raises(UserError, match="Another run has since replaced"):
        trainer.save_model(tmp_path / "copy")


def test_qlora_is_the_same_from_a_name_and_from_a_model_loaded_in_4_bits(tiny_model, chat_files, tmp_path):
    quantisation = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    curves = []
    for number, given in enumerate(
        [
            {"model": tiny_model, "quantization_config": quantisation},
            {"model": in_4bit(tiny_model, bnb_4bit_use_double_quant=True)},
        ]
    ):
        args = trl.SFTConfig(str(tmp_path / str(number)), max_steps=3, **ON_CPU)
        trainer = SFTTrainer(args=args, train_dataset=chat_files["few"][1], peft_config=LoraConfig(), **given)
        trainer.train()
        curves.append(losses(trainer))
    assert curves[0] == pytest.approx(curves[1], abs=1e-5)


def test_push_to_hub_sends_the_result_with_a_true_card(tiny_model, chat_files, tmp_path, monkeypatch):
    args = trl.SFTConfig(str(tmp_path), max_steps=1, hub_model_id="team/model", **ON_CPU)
    trainer = SFTTrainer(tiny_model, args, None, chat_files["few"][1], peft_config=LoraConfig(r=3, use_dora=True))
    trainer.train()
    with servers.hub() as (address, files):
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "hf_writes")
        trainer.push_to_hub()
    assert files["adapter_model.safetensors"] == (tmp_path / "adapter_model.safetensors").read_bytes()
    assert b"DoRA of rank 3" in files["README.md"] and b'name = "team/' in files["README.md"]


class Noting(TrainerCallback):
    def __init__(self):
        self.events = []

    def on_epoch_end(self, args, state, control, **others):
        self.events.append(("epoch", state.global_step))

    def on_save(self, args, state, control, **others):
        self.events.append(
            ("save", state.global_step, Path(args.output_dir, f"checkpoint-{state.global_step}").exists())
        )


def stopping_early(kind, name, chat_files, output):
    few, held_out = (Dataset.from_list(chat_files[part][1]) for part in ("few", "held_out"))
    settings = ON_CPU | {
        "learning_rate": 1e-2,
        "max_steps": 200,
        "eval_strategy": "steps",
        "eval_steps": 4,
        "save_steps": 4,
    }
    settings |= {"load_best_model_at_end": True, "train_sampling_strategy": "sequential", "save_total_limit": 1}
    noting, args = Noting(), trl.SFTConfig(str(output), **settings)
    trainer = kind(name, args, None, few, held_out, callbacks=[EarlyStoppingCallback(2, 0.05), noting])
    return trainer.train().global_step, trainer.state.best_global_step, sorted(noting.events)


def test_early_stopping_ends_the_run_where_trl_does(with_trl, tiny_model, chat_files, tmp_path):
    last, best, events = stopping_early(SFTTrainer, tiny_model, chat_files, tmp_path / "ours")
    assert (last, best, events) == with_trl(stopping_early, tiny_model, chat_files, tmp_path / "trl")
    assert 8 < last < 200
    assert runs.facts(tmp_path / "ours")["exported_step"] == best


def notebook_of_2024(name, texts, output):
    import torch_xla.runtime as xr

    xr.use_spmd()
    fsdp = {
        "fsdp_transformer_layer_cls_to_wrap": ["LlamaDecoderLayer"],
        "xla": True,
        "xla_fsdp_v2": True,
        "xla_fsdp_grad_ckpt": True,
    }
    with contextlib.redirect_stderr(io.StringIO()) as said:
        trainer = SFTTrainer(
            model=oracle.load(name),
            tokenizer=AutoTokenizer.from_pretrained(name),
            train_dataset=Dataset.from_dict({"quote": texts}),
            args=TrainingArguments(
                output_dir=output,
                per_device_train_batch_size=8,
                max_steps=3,
                learning_rate=1e-2,
                optim="adafactor",
                logging_steps=1,
                dataloader_drop_last=True,
                fsdp="full_shard",
                fsdp_config=fsdp,
            ),
            peft_config=LoraConfig(r=8, target_modules=["k_proj", "v_proj"], task_type="CAUSAL_LM"),
            dataset_text_field="quote",
            max_seq_length=64,
            packing=True,
        )
        trainer.train()
    return said.getvalue(), losses(trainer), trainer.model.generate(TOKENS, max_new_tokens=1).shape[1]


@pytest.mark.slow
def test_a_tpu_notebook_of_2024_runs(tiny_model, chat_files, tmp_path):
    child, texts = Child(4, CPU_NUM_DEVICES="4"), [as_text(record) for record in chat_files["many"][1]]
    said, curve, length = child.call(notebook_of_2024, tiny_model, texts, str(tmp_path))
    child.close()
    facts = runs.facts(tmp_path)
    assert (facts["backend"], facts["num_devices"], facts["global_batch"], length) == ("xla", 4, 8, 21)
    assert said.count("selects the xla backend, and makes per_device_train_batch_size the batch of all") == 1
    assert "keeps the TPU" in said
    assert curve[-1] < curve[0]


class Peeking(TrainerCallback):
    def on_step_end(self, args, state, control, model=None, **others):
        model(TOKENS)


class InsideTheStep(TrainerCallback):
    def on_optimizer_step(self, *args, **others): ...


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"data_collator": print}, "cannot honour data_collator"),
        ({"optimizers": (object(), None)}, "cannot honour optimizers"),
        ({"label_smoothing_factor": 0.1}, "cannot honour label_smoothing_factor"),
        ({"max_seq_lenght": 5}, "no setting max_seq_lenght"),
        ({"peft_config": LoraConfig(lora_bias=True)}, "cannot honour lora_bias"),
        ({"callbacks": [InsideTheStep]}, "InsideTheStep has on_optimizer_step"),
        ({"callbacks": [Peeking]}, r"uses model\.forward"),
        ({"formatting_func": print}, "must return a record's text"),
        ({"processing_class": "name"}, "must be a tokenizer"),
        ({"peft_config": LoraConfig(), "lora_r": 4}, "lora_r would have no effect"),
        ({"num_devices": 2}, "starts no processes"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tiny_model, chat_files, tmp_path, given, message):
    with pytest.raises(UserError, match=message):
        SFTTrainer(
            tiny_model, SFTConfig(str(tmp_path), max_length=128), train_dataset=chat_files["few"][1], **given
        ).train()


class Saving(TrainerCallback):
    def on_train_begin(self, *args, **others):
        self.trainer.save_model()


def test_what_would_be_saved_wrongly_is_refused(tiny_model, chat_files, tmp_path):
    args, saving = SFTConfig(str(tmp_path), max_steps=1, max_length=128, backend="cpu"), Saving()
    trainer = saving.trainer = SFTTrainer(
        tiny_model, args, None, chat_files["few"][1], peft_config=LoraConfig(), callbacks=[saving]
    )
    with pytest.raises(UserError, match="A callback calls trainer.save_model"):
        trainer.train()
    trainer.remove_callback(saving)
    trainer.train()
    trainer.model = trainer.model.merge_and_unload()
    with pytest.raises(UserError, match="holds an adapter, and this is a whole model"):
        trainer.save_model()  # transformers would add the adapter a second time
    assert not (tmp_path / "config.json").exists()


@pytest.mark.parametrize("adapter", [None, LoraConfig(target_modules=["embed_tokens"])], ids=["full", "lora"])
def test_added_tokens_that_would_not_be_learned_are_refused(tiny_model, chat_files, tmp_path, adapter):
    model, words = oracle.load(tiny_model), tiny.tokenizer()
    words.add_tokens([f"<{number}>" for number in range(385 - len(words))])
    model.resize_token_embeddings(len(words), mean_resizing=False)
    args, records = SFTConfig(str(tmp_path), max_length=128, backend="cpu"), chat_files["few"][1]
    with pytest.raises(UserError, match="1 more rows of tokens than its files. Pass its tokenizer"):
        SFTTrainer(model, args, None, records, peft_config=adapter).train()
    if adapter:
        with pytest.raises(UserError, match="Add lm_head to the target modules"):
            SFTTrainer(model, args, None, records, None, words, peft_config=adapter).train()


def test_each_of_trls_settings_is_in_exactly_one_class():
    kinds = (trl.SFTConfig, trl.ModelConfig, trl.ScriptArguments, trl.DatasetMixtureConfig)
    ours = {entry.name for entry in dataclasses.fields(SFTConfig)}
    classes = (ours, trl_names.RENAMED, trl_names.TRANSLATED, trl_names.IDLE, trl_names.LIMITED)
    names = {entry.name for kind in kinds for entry in dataclasses.fields(kind)}
    assert {name for name in names if sum(name in members for members in classes) != 1} == set()
    defaults = {e.name: e.default for kind in kinds for e in dataclasses.fields(kind) if e.name in trl_names.LIMITED}
    assert trl_names.translate(defaults) == {}


def test_yaml_for_trl_sft_runs(tiny_model, chat_files, tmp_path, capsys):
    (tmp_path / "run.yaml").write_text(f"""
model_name_or_path: {tiny_model}
model_revision: main
torch_dtype: float32
attn_implementation: flash_attention_2
datasets:
  - path: json
    data_files: {chat_files["many"][0]}
test_split_size: 0.1
use_peft: true
lora_task_type: CAUSAL_LM
lora_target_modules: all-linear
max_seq_length: 128
max_steps: 4
warmup_ratio: 0.5
optim: paged_adamw_32bit
do_eval: true
evaluation_strategy: epoch
gradient_checkpointing: true
gradient_checkpointing_kwargs:
  use_reentrant: false
log_level: info
hub_model_id: me/model
eval_steps: 100
logging_steps: 1
report_to: none
overwrite_output_dir: true
output_dir: {tmp_path / "out"}
""")
    assert main(["sft", "--config", str(tmp_path / "run.yaml"), "--use_liger_kernel", "--no_packing"]) == 0
    said = capsys.readouterr().err
    assert "no effect on the result: attn_implementation, do_eval, gradient_checkpointing_kwargs, log_level." in said
    assert "as in TRL: hub_model_id, eval_steps." in said
    assert runs.facts(tmp_path / "out")["settings"]["packing"] is False
    assert "no effect on the result: use_liger_kernel." in said
    assert runs.column(tmp_path / "out", "learning_rate") == pytest.approx([0, 1e-4, 2e-4, 1e-4])
    assert len(runs.column(tmp_path / "out", "eval_loss")) == 1


def test_a_base_model_and_its_tokenizer_get_the_new_tokens(chat_files, tmp_path):
    words = tiny.tokenizer(template=None, specials=("<end>",))
    name = tiny.model(tmp_path / "base", words=words, vocab_size=len(words), eos_token_id=0)
    model, args = oracle.load(name), SFTConfig(str(tmp_path / "run"), max_steps=2, max_length=128)
    trainer = SFTTrainer(model, args, None, chat_files["few"][1], chat_files["few"][1], words, peft_config=LoraConfig())
    trainer.train()
    prompt = words.apply_chat_template([{"role": "user", "content": "cat"}], return_tensors="pt")["input_ids"]
    assert prompt.max() >= len(AutoTokenizer.from_pretrained(name))
    assert trainer.model(prompt).logits.shape[-1] == len(words)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(runs.column(args.output_dir, "eval_loss")[0], abs=1e-5)
