"""What a script imports from trl beside its trainer."""

import dataclasses

import pytest
import torch
import trl
from peft import LoraConfig
from transformers import AutoTokenizer, BitsAndBytesConfig, TrainerCallback, TrainingArguments

import xlatune
from tests.support import oracle, tiny
from xlatune import ModelConfig, ScriptArguments, SFTConfig, SFTTrainer, TrlParser, UserError, setup_chat_format


def test_every_name_is_there():
    assert all(getattr(xlatune, name) for names in vars(xlatune)["_LATE"].values() for name in names.split())
    assert xlatune.get_peft_config is trl.get_peft_config


def test_the_parser_gives_trls_defaults_the_names_of_2024_and_our_settings(tmp_path):
    (tmp_path / "run.yaml").write_text(
        "max_seq_length: 64\nwarmup_ratio: 0.1\nevaluation_strategy: epoch\ntorch_dtype: bfloat16\ntf32: true\n"
        "trust_remote_code: true\nlerning_rate: 1\n"
    )
    flags = f"--config {tmp_path}/run.yaml --output_dir o --use_cpu --use_peft --lora_r 4 --overwrite_output_dir"
    parser = TrlParser((ScriptArguments, SFTConfig, ModelConfig))
    _, args, model = parser.parse_args_and_config([*flags.split(), "--max_minutes", "5"], False, False)
    assert (args.eval_strategy, args.max_seq_length) == ("epoch", 64)
    assert (model.torch_dtype, model.dtype, model.trust_remote_code) == ("bfloat16", "bfloat16", True)
    config = SFTTrainer("m", args, peft_config=xlatune.get_peft_config(model))._config()
    assert (config.max_length, config.warmup_steps, config.max_minutes, config.overwrite_output_dir) == (64, 0.1, 5, 1)
    assert (config.packing, config.per_device_train_batch_size, config.asked_dtype) == (False, 8, "bfloat16")
    with pytest.raises(ValueError, match="lerning_rate.*Did you mean learning_rate"):
        parser.parse_args_and_config(flags.split())


def test_the_parser_leaves_a_name_to_the_script_that_has_it():
    own = dataclasses.make_dataclass("Own", [("max_seq_length", int, 9), ("mesh", str, "fine")])
    given, args = TrlParser((own, TrainingArguments)).parse_args_and_config(["--use_cpu", "--max_seq_length", "5"])
    config = SFTTrainer("m", args)._config()
    assert (given.max_seq_length, config.max_length, config.mesh, config.asked_dtype) == (5, 1024, None, "float32")


def test_the_parser_gives_a_dpo_script_trls_class():
    (args,) = TrlParser(xlatune.DPOConfig).parse_args_and_config(["--use_cpu", "--beta", "0.3", "--mesh", "data=1"])
    config = xlatune.DPOTrainer("m", args=args)._config()
    assert (config.beta, config.mesh, config.learning_rate) == (0.3, "data=1", trl.DPOConfig.learning_rate)


def test_what_a_script_assigns_to_our_config_holds():
    args = SFTConfig("o", eval_steps=100)
    args.model_init_kwargs = {"revision": "v2", "quantization_config": BitsAndBytesConfig(load_in_4bit=True)}
    config = SFTTrainer("m", args, peft_config=LoraConfig())._config()
    assert (config.model_revision, config.load_in_4bit, config.bnb_4bit_quant_type) == ("v2", True, "fp4")
    assert not config.wants_evaluation
    assert SFTTrainer("m", args, eval_dataset=[], peft_config=LoraConfig())._config().eval_steps == 100


def test_setup_chat_format_gives_chatml_and_the_same_rows_each_time(tmp_path):
    words = tiny.tokenizer(template=None, specials=("<end>",))
    name = tiny.model(tmp_path, words=words, vocab_size=len(words), eos_token_id=0)
    (model, chat), (again, _) = (
        setup_chat_format(oracle.load(name), AutoTokenizer.from_pretrained(name), resize_to_multiple_of=8) for _ in "12"
    )
    text = chat.apply_chat_template([{"role": "user", "content": "cat"}], tokenize=False, add_generation_prompt=True)
    assert text == "<|im_start|>user\ncat<|im_end|>\n<|im_start|>assistant\n"
    assert chat.encode("<|im_end|>") == [len(words) + 1] == [model.generation_config.eos_token_id]
    assert model.lm_head.out_features % 8 == 0 and model.lm_head.out_features >= len(chat)
    assert torch.equal(model.lm_head.weight, again.lm_head.weight)


def test_a_trainer_names_all_that_it_refuses():
    class Inside(TrainerCallback):
        def on_substep_end(self, *args, **others): ...

    with pytest.raises(UserError, match="6 things must change") as raised:
        SFTTrainer(
            "m",
            trl.SFTConfig("o", use_cpu=True, label_smoothing_factor=0.1),
            compute_loss_func=print,
            callbacks=[Inside],
            peft_config=LoraConfig(lora_bias=True),
            compute_metrics=lambda given: {"most": given.predictions.max()},
            pakcing=True,
        )
    names = ("label_smoothing_factor", "compute_loss_func", "on_substep_end", "lora_bias", "compute_metrics", "pakcing")
    assert all(name in str(raised.value) for name in names)


@pytest.mark.parametrize(("kind", "layers"), [("llama", 2), ("smollm3", 7)])
def test_an_adapter_with_no_layers_named_gets_pefts_or_else_all(tmp_path, kind, layers):
    model = SFTTrainer(oracle.load(tiny.model(tmp_path, kind)), peft_config=LoraConfig()).model
    assert sum("lora_A" in name for name, _ in model.named_parameters()) == 2 * layers
