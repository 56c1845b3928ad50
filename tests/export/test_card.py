import contextlib
import re
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from tests.support import miniatures, tiny
from tests.support.children import train
from xlatune.config import SFTConfig
from xlatune.export.card import model_card
from xlatune.model.loading.files import ModelFiles
from xlatune.utils.filenames import is_our_card


def files_of(name):
    return ModelFiles(SFTConfig("unused", model_name_or_path=name))


def card_of(base_model, is_adapter=False, base=None, repository=None, facts=(), **settings):
    settings = vars(SFTConfig("unused", model_name_or_path=base_model, use_peft=is_adapter, **settings))
    known = {"settings": settings, "base_model": base_model, "step": 3, "global_batch": 8, "dtype": "float32"}
    return ModelCard(model_card(known | dict(facts), is_adapter, base, repository))


@pytest.mark.parametrize(("is_adapter", "relation"), [(True, "adapter"), (False, "finetune")])
def test_it_links_to_the_base_its_licence_and_the_data(miniature, is_adapter, relation):
    card = card_of("team/base", is_adapter, files_of(miniature("lfm2")), "me/tuned", dataset_name="team/chats")
    assert card.data.to_dict() == {
        "base_model": "team/base",
        "base_model_relation": relation,
        "datasets": ["team/chats"],
        "license": "other",
        "license_name": "lfm1.0",
        "license_link": "https://huggingface.co/team/base/blob/main/LICENSE",
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["sft", "generated_from_xlatune"],
    }
    assert 'name = "me/tuned"' in card.text and is_our_card(card.content.encode())


def test_it_names_no_path(miniature, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("secret/folder").mkdir(parents=True)
    data = ["secret/folder", "secret/a.jsonl", "/secret/b", "memory://secret/c", "secret/*", "team/chats"]
    base = miniature("gemma4")
    card = card_of(base, True, files_of(base), dataset_name=data)
    assert card.data.datasets == ["team/chats"] and card.data.base_model is None
    assert card.data.license_link.startswith("https://ai.google.dev/")
    assert "secret" not in card.content and str(Path(base).parent) not in card.content


def test_the_run_knows_best_which_data_was_on_the_hub():
    assert card_of("team/base", dataset_name="secret/folder", facts={"hub_datasets": []}).data.datasets is None


@pytest.mark.parametrize("theirs", [None, "No front matter", "---\nlicense: [\n---\n", "---\n- a list\n---\n"])
def test_a_base_without_a_readable_card_gives_no_licence(miniature, tmp_path, theirs):
    shutil.copy(Path(miniature("lfm2"), "config.json"), tmp_path)
    if theirs:
        (tmp_path / "README.md").write_text(theirs)
    assert card_of("team/base", base=files_of(str(tmp_path))).data.license is None


def run_snippet(settings, tmp_path, capsys, base, record, **changes):
    data = tiny.write_jsonl(tmp_path / "data.jsonl", [record])
    shared = {"backend": "cpu", "max_length": 32, "max_steps": 30, "learning_rate": 5e-3, "packing": False}
    result = train(
        settings(model_name_or_path=base, dataset_name=data, per_device_train_batch_size=1, **shared | changes)
    )
    card = Path(result.output_dir, "README.md").read_text()
    capsys.readouterr()
    with contextlib.chdir(result.output_dir):
        exec(re.search(r"```python\n(.*?)```", card, re.S)[1], names := {})
    assert names["output"].shape[1] < 32
    return capsys.readouterr().out, names["model"]


HELLO = {"messages": [{"role": "user", "content": "Hello!"}, {"role": "assistant", "content": "blue owl"}]}


@pytest.mark.slow(but=["lfm2-True"])
@pytest.mark.parametrize("use_peft", [True, False])
@pytest.mark.parametrize("name", ["qwen3.5", "lfm2"])
def test_the_snippet_answers_and_stops(miniature, settings, tmp_path, capsys, name, use_peft):
    """Qwen3.5 is multimodal, and as published it does not stop at the end of a turn."""
    said, model = run_snippet(settings, tmp_path, capsys, miniature(name), HELLO, use_peft=use_peft)
    assert said == "blue owl\n"
    assert type(model.get_base_model() if use_peft else model) is miniatures.published_class(miniature(name))


@pytest.mark.parametrize(
    ("record", "answer"), [(HELLO, "blue owl\n"), ({"text": "Hello! blue owl"}, " blue owl\n")], ids=["chat", "text"]
)
def test_the_snippet_of_a_base_with_no_template(settings, tmp_path, capsys, record, answer):
    """For a chat it gains ChatML's tokens, and the embedding grows."""
    words = tiny.tokenizer(template=None, specials=("<s>", "</s>"))
    base = tiny.model(tmp_path / "base", words=words, vocab_size=len(words))
    assert run_snippet(settings, tmp_path, capsys, base, record, use_peft=True)[0] == answer
