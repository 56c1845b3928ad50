"""Images in the data, as people save them."""

import base64
import functools
import io
import json
import os
import random
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image

from tests.support import images, tiny
from xlatune import SFTConfig, UserError
from xlatune.data.images.loading import decoded
from xlatune.data.packing import pack_with_images, patch_budget
from xlatune.data.types import images_of
from xlatune.distributed.mesh import fit_mesh
from xlatune.training.inputs import RunInputs
from xlatune.training.setup import Placement, set_up

A, B = images.noise((64, 40), 1), images.noise((30, 90), 2)
ANSWER = {"role": "assistant", "content": "owl"}
SLOT, ASK = {"type": "image"}, {"type": "text", "text": "red cat"}


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(saved(image)).decode()}"


def chat(*content, **columns):
    question = content[0] if isinstance(content[0], str) else list(content)
    return {"messages": [{"role": "user", "content": question}, ANSWER], **columns}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pics").mkdir()
    A.save(tmp_path / "pics/a.png")
    B.save(tmp_path / "pics/b ü.png")
    return tmp_path


@pytest.fixture
def read(miniature, folder):
    """Takes a file, records to put in one, or an object for `train_dataset`."""

    def run(data=None, given=None, model="smolvlm", **settings):
        name = tiny.write_jsonl(folder / "data.jsonl", data) if isinstance(data, list) else data and str(data)
        config = SFTConfig("unused", model_name_or_path=miniature(model), dataset_name=name, **settings)
        return set_up(config, Placement(fit_mesh(None, 1)), RunInputs(train_dataset=given)).data

    return run


def shown(data):
    """The first example's tokens and pixels."""
    example = data.as_read[0]
    return example.tokens.tolist(), [decoded(image.content()).tobytes() for image in images_of(example)]


@pytest.fixture(scope="module")
def wanted(miniature):
    processor = images.processor_of(miniature("smolvlm"))

    def by_processor(*own, question=(ASK,)):
        turns = chat(*({"type": "image", "image": image} for image in own), *question)["messages"]
        turns[1] = ANSWER | {"content": [{"type": "text", "text": "owl"}]}
        return images.inputs_of(processor, turns)["input_ids"][0].tolist(), [image.tobytes() for image in own]

    return by_processor


BOTH = ["pics/a.png", "pics/b ü.png"]
FORMS = {
    "a column": chat("red cat", images=BOTH),
    "a column of JSON": chat("red cat", Images=json.dumps(BOTH)),
    "empty parts": chat(SLOT, SLOT, ASK, images=BOTH),
    "parts as Arrow pads them": chat(*[SLOT | {"text": None, "index": 0}] * 2, ASK | {"index": None}, images=BOTH),
    "marks": chat("<image>\n<image>\nred cat", images=BOTH),
    "another model's marks": chat("<|vision_start|><|image_pad|><|vision_end|>" * 2 + "red cat", images=BOTH),
    "transformers": chat(SLOT | {"url": BOTH[0]}, SLOT | {"path": f"./{BOTH[1]}"}, ASK),
    "under value": chat(*({"type": "image_url", "value": one} for one in BOTH), {"type": "text", "value": "red cat"}),
    "under content": chat(*(SLOT | {"content": one} for one in BOTH), {"type": "text", "content": "red cat"}),
    "a question of parts": {"question": [*(SLOT | {"image": one} for one in BOTH), ASK], "answer": "owl"},
    "a column of Python's repr": chat("red cat", images=repr(BOTH)),
    "windows": chat(SLOT | {"image": "pics\\a.png"}, SLOT | {"image": BOTH[1]}, ASK),
    "openai": chat(*({"type": "image_url", "image_url": {"url": data_url(one)}} for one in (A, B)), ASK),
    "responses": chat(*({"type": "input_image", "image_url": data_url(one)} for one in (A, B)), ASK),
    "anthropic": chat(*(SLOT | {"source": {"type": "base64", "data": data_url(one)[22:]}} for one in (A, B)), ASK),
    "ollama": {"messages": [{"role": "user", "content": "red cat", "images": BOTH}, ANSWER]},
    "parts beside marks": chat(*(SLOT | {"image": one} for one in BOTH), ASK | {"text": "<image>\n<image>\nred cat"}),
    "llava": {
        "image": BOTH,
        "conversations": [{"from": "human", "value": "<image><image>red cat"}, {"from": "gpt", "value": "owl"}],
    },
    "qwen-vl": chat(f"<img>{BOTH[0]}</img>\n<img>{BOTH[1]}</img>\nred cat"),
    "a list of questions": {"images": BOTH, "qa": [{"question": "red cat", "answer": "owl"}] * 2},
    "a question and an answer": {"images": BOTH, "question": "red cat", "answer": "owl"},
    "a prompt and a completion": {"images": BOTH, "prompt": "red cat", "completion": "owl"},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_processors_tokens_and_the_same_pixels(read, wanted, form):
    assert shown(read([FORMS[form]])) == wanted(A, B)


def test_files_and_objects_that_hold_their_images(read, wanted, folder):
    table = datasets.Dataset.from_list([chat("red cat", images=[A, B])])
    table.to_parquet(folder / "set.parquet")
    table.save_to_disk(folder / "saved")
    with zipfile.ZipFile(folder / "set.zip", "w") as archive:
        archive.writestr("inner/data.jsonl", json.dumps(FORMS["marks"]))
        for name, image in zip(BOTH, (A, B), strict=True):
            archive.writestr(f"inner/{name}", saved(image))
    for name in ("set.parquet", "saved", "set.zip"):
        assert shown(read(folder / name)) == wanted(A, B), name
    in_parts = chat(SLOT | {"image": A}, SLOT | {"image": saved(B)}, ASK)
    for given in (table, table.to_iterable_dataset(), [in_parts]):
        assert shown(read(given=given)) == wanted(A, B)


def test_an_image_folder_and_a_column_of_another_name(read, wanted, folder):
    (folder / "pics/metadata.csv").write_text("file_name,caption\na.png,owl\n")
    assert shown(read(folder / "pics")) == wanted(A, question=())
    record = {"scan": BOTH[0], "question": "red cat", "answer": "owl"}
    assert shown(read([record], dataset_image_field="scan")) == wanted(A)


def test_an_image_is_taken_as_a_viewer_shows_it(read):
    turned, flat = Image.Exif(), Image.new("RGB", (20, 10), (90, 90, 90))
    turned[0x0112] = 6
    half = Image.new("RGBA", (20, 10), (0, 0, 0, 0))
    half.paste((90, 90, 90, 255), (0, 0, 10, 10))
    on_white = flat.copy()
    on_white.paste("white", (10, 0, 20, 10))
    files = [
        (saved(A.transpose(Image.Transpose.ROTATE_90), exif=turned), A),
        (saved(flat.convert("L")), flat),
        (saved(Image.new("I;16", flat.size, 90 * 256)), flat),
        (saved(flat.quantize(), "GIF"), flat),
        (saved(flat.convert("CMYK"), "TIFF"), flat),
        (saved(half), on_white),
        (saved(half.quantize()), on_white),
    ]
    given = [chat("red cat", images=[content for content, _ in files])]
    assert shown(read(given=given))[1] == [image.tobytes() for _, image in files]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (chat("red cat", image="pics/c.png"), "pics/c.png is missing"),
        (chat("red cat", image="cut.png"), "cut.png cannot be read"),
        (chat("red cat", image="data.jsonl"), "no format that Pillow reads"),
        (chat("red cat", image="huge.png"), "9,000 × 9,000 pixels"),
        (chat("red cat", image=7), "of the type int"),
        (chat("<image> red cat", images=BOTH), r"2 image\(s\), and 1 image mark"),
        (chat(SLOT, SLOT, ASK, image=BOTH[0]), r"1 image\(s\), and 2 image mark"),
        (chat(SLOT | {"path": BOTH[0]}, ASK, image=BOTH[1]), "a part has the image pics/a.png, and its column"),
        ({"input_ids": [5, 6, 7], "pixel_values": [[0.5]]}, "runs the processor itself"),
        (chat(SLOT, ASK), r"0 image\(s\), and 1"),
        (chat("<image> red cat", image=None), "has no image"),
        (chat("red cat", image="http://127.0.0.1:9/a.png"), "fetch_image_urls"),
        ({"messages": [ANSWER | {"role": "user"}, ANSWER | {"content": [SLOT]}], "image": BOTH[0]}, "an answer has"),
    ],
)
def test_a_fault_is_named_with_its_record(read, folder, record, cause):
    (folder / "cut.png").write_bytes(saved(A)[:300])
    if "huge" in str(record):  # only its header is whole, so decoding it would fail otherwise
        (folder / "huge.png").write_bytes(saved(Image.new("1", (9000, 9000)))[:100])
    with pytest.raises(UserError, match=rf"data.jsonl, line 2: .*{cause}"):
        read([FORMS["marks"], record])


def test_a_web_address_is_fetched_only_if_allowed(read, wanted, folder):
    asked = []

    class Noting(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Noting, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/pics/a.png"
        table = datasets.Dataset.from_list([chat("red cat", image=address)]).cast_column("image", datasets.Image())
        for given in ([chat("red cat", image=address)], table):
            with pytest.raises(UserError, match="is a web address"):
                read(given=given)
        assert not asked
        assert shown(read(given=table, fetch_image_urls=True)) == wanted(A)
        server.shutdown()


def test_no_model_trains_blind_unless_told_to(read):
    with pytest.raises(UserError, match="no vision tower.*ignore_images"):
        read([FORMS["marks"]], model="qwen3")
    for model in ("qwen3", "smolvlm"):
        text = shown(read([chat("red cat")], model=model))
        assert shown(read([FORMS["marks"]], model=model, ignore_images=True)) == text
    with pytest.raises(UserError, match="train_projector would have no effect"):
        read([chat("red cat")], train_projector=True)


@pytest.mark.parametrize("column", [{"jpg": saved(A)}, {"meta": {"image": BOTH[0]}}, {"image_path": BOTH[0]}])
def test_a_picture_in_a_column_of_another_name_is_shown_or_stops_the_run(read, wanted, folder, monkeypatch, column):
    monkeypatch.chdir(folder)
    given, (name,) = [chat("red cat", **column)], column
    with pytest.raises(UserError, match=f"{name} holds a picture"):
        read(given=given, model="qwen3")
    if name == "meta":
        with pytest.raises(UserError, match="--dataset_image_field meta"):
            read(given=given)
    assert shown(read(given=given, dataset_image_field=name if name == "meta" else None)) == wanted(A)
    assert not read(given=given, dataset_ignore_columns=name).has_images


def test_where_a_shown_image_came_from_is_no_second_picture(read, wanted):
    assert shown(read([chat("red cat", image=BOTH[0], image_url="https://example.org/a.png")])) == wanted(A)
    with pytest.raises(UserError, match="image_2 holds a picture"):
        read([chat("red cat", image=BOTH[0], image_2=BOTH[1])])


@pytest.mark.parametrize(
    "record",
    [
        chat(f"<img>{BOTH[0]}</img>\nred cat"),
        chat("<image>\nred cat"),
        {"messages": [{"role": "user", "content": "red cat", "images": BOTH}, ANSWER]},
        {"prompt": f"<img>{BOTH[0]}</img>red cat", "completion": "owl"},
    ],
)
def test_an_image_in_the_text_stops_a_model_with_no_tower(read, record):
    with pytest.raises(UserError, match="no vision tower.*ignore_images"):
        read([record], model="qwen3")
    assert shown(read([record], model="qwen3", ignore_images=True)) == shown(read([chat("red cat")], model="qwen3"))


def test_boxes_that_are_not_filled_in_stop_the_run(read):
    record = {"image": BOTH[0], "question": "<ref-object>", "answer": "<bbox>"}
    with pytest.raises(UserError, match="(?s)not filled in from objects.*--dataset_ignore_columns objects"):
        read([record | {"objects": {"ref": ["cat"], "bbox": [[1, 2, 3, 4]]}}])


SHOT = [SLOT | {"source": {"type": "base64", "data": data_url(A)[22:]}}, ASK]


@pytest.mark.parametrize(
    "result",
    [
        {"role": "tool", "content": [SLOT | {"image": BOTH[0]}, ASK]},
        {"role": "user", "content": [{"type": "tool_result", "content": SHOT}]},
    ],
)
def test_an_image_in_a_tools_result_is_shown(read, miniature, result):
    question, answer = chat(ASK)["messages"][0], ANSWER | {"content": [{"type": "text", "text": "owl"}]}
    turns = [question, answer, {"role": "tool", "content": [SLOT | {"image": A}, ASK]}, answer]
    tokens = images.inputs_of(images.processor_of(miniature("smolvlm")), turns)["input_ids"][0].tolist()
    assert shown(read([{"messages": [question, answer, result, answer]}])) == (tokens, [A.tobytes()])


def test_images_of_more_than_8_bits_give_the_picture(read):
    grey = np.tile(np.linspace(0, 255, 52).astype(np.int32), (8, 1))
    ranges = [grey, grey * 257, grey * 16, grey * 2**23, grey * 9 - 1000]
    ranges += [np.float32(grey * factor + offset) for factor, offset in ((1 / 255, 0), (1, 0), (257, 0), (1e-4, -0.01))]
    files = [b"P5 52 8 65535\n" + (grey * 257).astype(">u2").tobytes(), Image.fromarray(np.float32(grey / 255))]
    files += [saved(Image.fromarray(values), "TIFF") for values in ranges]
    for number, pixels in enumerate(shown(read(given=[chat("red cat", images=files)]))[1]):
        assert abs(np.frombuffer(pixels, np.uint8)[::3] - grey.ravel()).max() <= 1, number


def test_an_image_that_is_put_beside_the_data_comes_before_the_cached_one(read, folder, monkeypatch):
    monkeypatch.chdir(folder / "pics")
    record = chat("red cat", image="a.png")
    assert shown(read([record]))[1] == [A.tobytes()]
    B.save(folder / "a.png")
    assert shown(read([record]))[1] == [B.tobytes()]


def test_an_images_content_is_part_of_the_datas_identity_and_its_name_is_not(read, folder):
    record, path = chat("red cat", image="pics/a.bmp"), folder / "pics/a.bmp"
    A.save(path)
    first, date = read([record]).train.fingerprint, path.stat()
    assert read([chat("red cat", image=str(path))]).train.fingerprint == first
    images.noise(A.size, 3).save(path)
    os.utime(path, ns=(date.st_atime_ns, date.st_mtime_ns))
    assert path.stat().st_size == date.st_size and read([record]).train.fingerprint != first


def test_an_images_tokens_are_never_cut_and_carry_no_loss(read):
    turns = chat(SLOT, ASK)["messages"] + chat(ASK, SLOT)["messages"]
    record = {"messages": turns, "images": BOTH}
    whole = read([record], assistant_only_loss=False).as_read[0]
    first, second = images_of(whole)
    assert whole.loss_mask.sum() == len(whole.loss_mask) - 1 - first.length - second.length
    for end in (second.start + 1, second.start + second.length - 1):
        cut = read([record], max_length=end, assistant_only_loss=False).train.examples[0]
        assert (len(cut.tokens), len(images_of(cut))) == (second.start, 1)


@pytest.mark.parametrize(("model", "most"), [("smolvlm", 4), ("qwen3.5", 4), ("qwen2.5-vl", 4), ("gemma4", 70)])
def test_max_image_tokens_bounds_an_image(read, miniature, model, most):
    token = json.loads(Path(miniature(model), "config.json").read_text())["image_token_id"]
    given = [chat("red cat", image=images.noise((900, 700), 0))]
    assert 0 < shown(read(given=given, model=model, max_image_tokens=most))[0].count(token) <= most


@pytest.mark.parametrize("seed", range(5))
def test_packing_keeps_both_budgets_and_wastes_little(seed):
    rng = random.Random(seed)
    patches = np.array([4 * rng.choice([0, rng.randint(16, 200)]) for _ in range(1000)])
    lengths = patches // 4 + [rng.randint(10, 200) for _ in patches]
    sequences = pack_with_images(lengths, patches, 2048, np.arange(1000))
    assert sorted(sum(sequences, [])) == list(range(1000))
    assert all(lengths[own].sum() <= 2048 for own in sequences)
    assert all(patches[own].sum() <= patch_budget(lengths, patches, 2048) for own in sequences)
    assert lengths.sum() / (2048 * len(sequences)) > 0.9


def test_inspect_shows_the_images(miniature, folder, capsys):
    from xlatune.cli import main

    data = tiny.write_jsonl(folder / "data.jsonl", [FORMS["marks"], chat("owl"), chat("cat", image=BOTH[0])])
    thumbnails = folder / "thumbnails.json"
    words = f"inspect --model_name_or_path={miniature('smolvlm')} --dataset_name={data} --thumbnails_file={thumbnails}"
    assert main(words.split()) == 0
    printed = capsys.readouterr().out
    assert "3 images, 2 of them different, in 2 of 3 examples" in printed
    assert "Image 2: 30 × 90 pixels" in printed and "<image>×4" in printed
    assert list(map(len, json.loads(thumbnails.read_text()))) == [2, 0, 1]
