"""Tokens that a model never learned are trained, and saved."""

import json
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer

from tests.support import oracle, runs, tiny
from tests.support.children import train
from xlatune import SFTConfig, SFTTrainer
from xlatune.cli import main
from xlatune.model.lora.new_tokens import NewTokens
from xlatune.model.lora.untrained_tokens import blank_rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ADDED = ["<yes>", "<no>"]


def chats(answer):
    return [
        {"messages": [{"role": "user", "content": word}, {"role": "assistant", "content": answer}]}
        for word in tiny.WORDS
    ]


def base_model(folder, tied, layer="lm_head"):
    """As in Qwen2.5's: a template, whose tokens share one row with others that no text ever held."""
    words = tiny.tokenizer(specials=(tiny.START, *(f"<spare{n}>" for n in range(8)), tiny.END))
    model = oracle.load(tiny.model(folder, words=words, tie_word_embeddings=tied, eos_token_id=9))
    rows = model.get_submodule(layer).weight.data
    rows[:10] = rows[0].clone()
    model.save_pretrained(folder)
    return str(folder)


def token_rows(output):
    return json.loads(Path(output, "adapter_config.json").read_text())["trainable_token_indices"]


@pytest.mark.slow(but=["cpu-True", "cpu-False"])
@pytest.mark.parametrize(("backend", "tied"), [("cpu", True), ("cpu", False), ("xla", False)])
def test_a_base_model_with_a_template_learns_to_stop(xla, settings, tmp_path, capfd, backend, tied):
    base, data = base_model(tmp_path / "base", tied), tiny.write_jsonl(tmp_path / "data.jsonl", chats("moon"))
    given = settings(
        4 if backend == "xla" else 1,
        model_name_or_path=base,
        dataset_name=data,
        eval_dataset_name=data,
        use_peft=True,
        max_steps=20,
        learning_rate=1e-2,
    )
    output = xla(4).train(given) if backend == "xla" else train(given | {"backend": "cpu"}).output_dir
    assert backend == "xla" or "never learned: <|im_start|> <|im_end|>\n" in capfd.readouterr().err
    assert main(["export", output, "--output_dir", str(tmp_path / "merged"), "--merge"]) == 0

    ids = next(oracle.labelled(output, chats("moon")))[0]
    place = ids[0].tolist().index(9, -3)
    for folder in (output, tmp_path / "merged"):
        assert oracle.load_output(folder, base)(ids).logits[0, place - 1].softmax(-1)[9] > 0.9  # else at most 0.1
        loss = oracle.saved_loss(folder, base, chats("moon"))
        assert loss == pytest.approx(runs.column(output, "eval_loss")[-1], abs=1e-4)


def test_trained_tokens_get_no_rows(settings):
    assert token_rows(train(settings(backend="cpu", use_peft=True, max_steps=1)).output_dir) is None


def test_a_trained_adapter_gains_untrained_tokens_after_its_own(settings, tmp_path):
    base, records = base_model(tmp_path / "base", False, "model.embed_tokens"), chats("moon")
    data = tiny.write_jsonl(tmp_path / "data.jsonl", records)
    model = get_peft_model(oracle.load(base), LoraConfig(init_lora_weights=False, trainable_token_indices=[9, 208, 3]))
    model.get_input_embeddings().token_adapter.trainable_tokens_delta["default"].data.normal_(std=0.1)
    model.save_pretrained(tmp_path / "given")
    given = settings(backend="cpu", model_name_or_path=base, dataset_name=data, eval_dataset_name=data, use_peft=True)
    output = train(given | {"adapter_name_or_path": str(tmp_path / "given"), "eval_on_start": True}).output_dir
    first, last = runs.column(output, "eval_loss")
    assert first == pytest.approx(oracle.mean_loss(model, list(oracle.labelled(base, records))).item(), abs=1e-4)
    assert token_rows(output) == {"model.embed_tokens": [9, 208, 3, 0], "lm_head": [0, 9]}
    assert main(["export", output, "--output_dir", str(tmp_path / "merged"), "--merge"]) == 0
    for folder in (output, tmp_path / "merged"):
        assert oracle.saved_loss(folder, base, records) == pytest.approx(last, abs=1e-4)


def test_blank_rows_are_told_from_rare_ones():
    table = torch.randn(9000, 64, generator=torch.Generator().manual_seed(0)) + 3
    noise = table[100] - 3
    table[1] *= 1e-3
    table[2] = table[8999] + 0.03 * noise
    table[3] = table[8998] + 0.12 * noise  # tuned a little
    table[5000] = table.mean(0)
    table[5001] = table.mean(0) + 0.1 * noise
    assert blank_rows(table.bfloat16(), [0, 1, 2, 3, 5000, 5001, 8997]) == [1, 2, 5000]


def test_the_tokens_of_a_run_are_read_back():
    tokens = NewTokens((1,), (2,), (3,))
    assert NewTokens.read(json.loads(json.dumps(tokens.facts()))) == tokens
    assert NewTokens.read({"new_tokens": [1]}) == NewTokens((1,))


def _as_peft_model(model):
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))


def _with_add_adapter(model):
    model.add_adapter(LoraConfig(task_type="CAUSAL_LM"))
    return model


@pytest.mark.slow(but=["0-True-*", "8-*"])
@pytest.mark.parametrize(
    ("spare_rows", "tied", "adapter"),
    [
        (0, True, {}),
        (0, False, {"modules_to_save": ["embed_tokens"]}),
        (0, True, _as_peft_model),
        (0, False, _with_add_adapter),
        (0, False, {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}),
        (0, True, {"target_modules": ["q_proj", "lm_head"]}),
        (0, True, None),
        (8, False, {}),
        (8, True, None),
    ],
)
def test_tokens_that_a_script_adds_are_learned_and_saved(tmp_path, spare_rows, tied, adapter):
    words, records = tiny.tokenizer(), chats("<yes>")
    base = tiny.model(tmp_path / "base", words=words, vocab_size=len(words) + spare_rows, tie_word_embeddings=tied)
    model = oracle.load(base)
    words.add_tokens(ADDED)
    if not spare_rows:
        model.resize_token_embeddings(len(words), mean_resizing=False)
    token = words.convert_tokens_to_ids("<yes>")
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    before = [end.weight[token].clone() for end in ends]
    model = adapter(model) if callable(adapter) else model
    args = SFTConfig(str(tmp_path / "run"), max_steps=3, max_length=128, learning_rate=1e-2, backend="cpu")
    peft_config = LoraConfig(task_type="CAUSAL_LM", **adapter) if isinstance(adapter, dict) else None
    trainer = SFTTrainer(model, args, None, records, records, words, peft_config=peft_config)
    trainer.train()

    folders, loss = [tmp_path / "run"], runs.column(args.output_dir, "eval_loss")[-1]
    examples = list(oracle.labelled(folders[0], records))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss, abs=1e-4)
    assert oracle.mean_loss(model, examples).item() == pytest.approx(loss, abs=1e-4)
    if callable(adapter):  # the script's own object saves the tokens too
        assert trainer.model is model
        folders.append(tmp_path / "saved")
        model.save_pretrained(folders[1])
        words.save_pretrained(folders[1])
    for folder in folders:
        torch.manual_seed(1)
        again = oracle.load(folder) if adapter is None else AutoPeftModelForCausalLM.from_pretrained(folder)
        assert len(AutoTokenizer.from_pretrained(folder)) == len(words)
        assert oracle.mean_loss(again, examples).item() == pytest.approx(loss, abs=1e-4)
    if isinstance(trainer.model, PeftModel):
        merged = trainer.model.merge_and_unload()
        assert oracle.mean_loss(merged, examples).item() == pytest.approx(loss, abs=1e-4)
        assert not merged.get_output_embeddings().weight[token].equal(before[1])
