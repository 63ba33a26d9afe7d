"""The ways in which a row has images, and what is wrong with some."""

import base64
import http.server
import io
import json
import os
import subprocess
import sys
import threading
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image
from transformers.image_utils import load_image

from crosstune import SFTConfig, SFTTrainer, UserError, api, read_messages
from crosstune.backend.vision import KeptFeatures, Vision
from crosstune.data.images import files
from crosstune.data.stats import counts
from crosstune.trainers.base import plan_for
from tests import runs
from tests.images.models import ON_BOTH, ON_TORCH, chat, inputs_of, mixed_rows, picture, processor_of


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


CAT = png(picture(0))
BASE64 = base64.b64encode(CAT).decode()
URL = f"data:image/png;base64,{BASE64}"
REPLY = {"role": "assistant", "content": "A cat."}


def asked(*parts, **columns):
    return {
        "messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}, REPLY],
        **columns,
    }


def said(text, **columns):
    return {"messages": [{"role": "user", "content": text}, REPLY], **columns}


@pytest.fixture
def planned(vlm, tmp_path):
    """Rows that are JSON go to a file, beside cat.png."""
    (tmp_path / "cat.png").write_bytes(CAT)

    def make(rows, family="qwen3_5", **keys):
        if isinstance(rows, list) and "<" not in json.dumps(rows, default=lambda _: "<object").replace(
            "<i", ""
        ):
            rows = runs.write_jsonl(tmp_path / "rows.jsonl", rows)
        values = {"model": vlm(family), "dataset": rows, **keys}
        return plan_for(api.make_trainer(None, values, needs_backend=False), None)

    return make


def sequences(plan):
    return [sequence for sample in plan.data.train.samples() for sequence in sample.sequences]


FORMS = {
    "TRL": asked({"type": "image"}, images=[picture(0)]),
    "TRL, one": asked({"type": "image", "text": None, "index": 0}, image=picture(0)),
    "TRL, no marker": said("What?", images=["cat.png"]),
    "transformers": asked({"type": "image", "path": "cat.png"}),
    "in the part and the column": asked({"type": "image", "image": "cat.png"}, images=["cat.png"]),
    "OpenAI": asked({"type": "image_url", "image_url": {"url": URL, "detail": "low"}}),
    "OpenAI's responses": asked({"type": "input_image", "image_url": URL}),
    "Anthropic": asked({"type": "image", "source": {"type": "base64", "data": BASE64}}),
    "Gemini": asked({"inlineData": {"mimeType": "image/png", "data": BASE64}}),
    "Bedrock": asked({"image": {"format": "png", "source": {"bytes": CAT}}}),
    "ms-swift": {"query": "<image>What?", "response": "A cat.", "images": "cat.png"},
    "LLaMA-Factory": {
        "conversations": [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "A cat."}],
        "images": ["cat.png"],
    },
    "Alpaca": {"instruction": "<image>What?", "output": "A cat.", "images": '["cat.png"]'},
    "a message's key": {"messages": [{"role": "user", "content": "What?", "images": [CAT]}, REPLY]},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_processors_ids_and_pixels(form, planned, vlm):
    plan = planned([FORMS[form]])
    (sequence,) = sequences(plan)
    expected = inputs_of(processor_of(vlm("qwen3_5"), "qwen3_5"), chat("@What?", "A cat.", picture(0)))
    assert sequence.input_ids.tolist() == expected["input_ids"][0].tolist()
    assert sequence.labels.tolist() == expected["labels"][0].tolist()
    pixels = plan.vision.pixels(sequence.images[0].image)
    np.testing.assert_array_equal(pixels["pixel_values"], expected["pixel_values"])
    assert not plan.data.reports[0].warnings() and not plan.data.reports[0].unused_columns


def test_a_datasets_image_column_in_parquet_and_in_memory(planned, tmp_path):
    import datasets

    rows = datasets.Dataset.from_list([said("<image>What?", images=[picture(0)]), said("Hi", images=[])])
    rows.to_parquet(tmp_path / "rows.parquet")
    for source in (str(tmp_path / "rows.parquet"), rows):
        with_image, without = sequences(planned(source))
        assert [placed.image.size for placed in with_image.images] == [(24, 16)] and not without.images


@pytest.mark.parametrize("mode", ["rotated", "RGBA", "LA", "L", "1", "CMYK", "P", "I;16"])
def test_an_image_comes_out_as_the_processors_loader_gives_it(mode, tmp_path):
    image, settings = picture(0), {}
    if mode == "rotated":
        settings["exif"] = exif = Image.Exif()
        exif[0x0112] = 6
    elif mode == "P":
        image, settings["transparency"] = image.quantize(8), 0
    else:
        image.putalpha(picture(1).convert("L"))
        image = image.convert("L" if mode == "I;16" else mode).convert(mode)
    image.save(path := str(tmp_path / ("a.jpg" if mode in ("rotated", "CMYK") else "a.png")), **settings)
    with Image.open(path) as opened:
        for given in (path, opened):
            got = files.decode(files.read(files.source_of(given)), "")
            np.testing.assert_array_equal(got, load_image(path))
    assert got.size == ((16, 24) if mode == "rotated" else (24, 16))


BAD = {
    "missing": (said("<image>?", images=["dog.png"]), "dog.png does not exist"),
    "cut short": (said("<image>?", images=["cut.png"]), "cut.png is damaged"),
    "not an image": (said("<image>?", images=["rows.jsonl"]), "rows.jsonl is in no format"),
    "enormous": (said("<image>?", images=["huge.png"]), "huge.png is over the limit"),
    "a sliver": (said("<image>?", images=["sliver.png"]), "sliver.png is refused by the model's processor"),
    "too few": (said("<image><image>?", images=["cat.png"]), r"1 image \(cat.png\) and marks 2"),
    "too many": (said("<image>?", images=["cat.png"] * 2), r"2 images \(cat.png, cat.png\) and marks 1"),
    "an empty column": (said("<image>?", images=[]), "0 images and marks 1"),
    "no column": (asked({"type": "image"}), "0 images and marks 1"),
    "a spelled token": (said("<|image_pad|>?"), "marks 1 more"),
    "on the web": (
        said("?", images=["http://127.0.0.1:9/a.png?sig=x"]),
        "a.png is a URL.*allow_image_urls",
    ),
    "a chained URL": (said("?", images=["simplecache::memory://a.png"]), "a.png is a URL"),
    "in a reply": (
        {"messages": [said("?")["messages"][0], {**REPLY, "images": ["cat.png"]}]},
        "a reply with",
    ),
    "video": (said("<video>?", videos=["a.mp4"]), "'videos' holds sound or video"),
    "audio": (asked({"type": "input_audio", "input_audio": {"data": "AA=="}}), "'input_audio'"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_row_is_named_or_skipped(case, planned, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_PIXELS", 10_000)
    (tmp_path / "cut.png").write_bytes(CAT[:600])
    picture(0, (101, 100)).save(tmp_path / "huge.png")
    picture(0, (900, 2)).save(tmp_path / "sliver.png")
    row, message = BAD[case]
    rows = runs.write_jsonl(tmp_path / "rows.jsonl", [FORMS["LLaMA-Factory"], row])
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: .*{message}"):
        planned(rows)
    assert planned(rows, on_bad_row="skip").data.reports[0].counts[counts.BAD_ROWS] == 1


def test_a_text_model_refuses_images_unless_they_are_ignored(tiny):
    def make(row, **keys):
        return plan_for(
            api.make_trainer(None, {"model": tiny, "dataset": [row], **keys}, needs_backend=False), None
        )

    with pytest.raises(UserError, match=r"reads only text.*ignore_keys"):
        make(FORMS["OpenAI"])
    (ignored,), (plain,) = (
        sequences(make(FORMS["OpenAI"], ignore_keys=["images"])),
        sequences(make(said("What?"))),
    )
    assert ignored.input_ids.tolist() == plain.input_ids.tolist()


def test_a_tools_image_stays_with_its_result():
    result = {
        "type": "tool_result",
        "content": [{"type": "image", "source": {"type": "base64", "data": BASE64}}],
    }
    (message,) = read_messages([{"role": "user", "content": [result]}])
    assert (message["role"], message["content"]) == ("tool", "<image>")
    assert list(map(files.source_of, message["images"])) == [CAT]


def test_a_column_that_the_user_reads_as_text_is_no_image(vlm, tiny):
    for model in (tiny, vlm("qwen3_5")):
        config = SFTConfig(model=model, dataset=[{"image": "A door"}])
        trainer = SFTTrainer(config, formatting_func=lambda row: said(row["image"])["messages"])
        assert plan_for(trainer, None).vision is None
    config = SFTConfig(model=vlm("qwen3_5"), dataset=[{"image": URL}])
    passing_on = SFTTrainer(config, formatting_func=lambda row: said("What?", image=row["image"]))
    assert sequences(plan_for(passing_on, None))[0].images


def test_urls_are_fetched_on_request(planned, tmp_path):
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        plan = planned(
            [said("?", images=[f"http://127.0.0.1:{server.server_port}/cat.png"])], allow_image_urls=True
        )
        server.shutdown()
    assert plan.vision.pixels(sequences(plan)[0].images[0].image)["pixel_values"].size


@pytest.mark.parametrize(
    ("side", "length", "kept"), [("right", 10, 0), ("right", 38, 1), ("left", 30, 0), ("left", 20, 0)]
)
def test_max_length_never_cuts_an_image(side, length, kept, planned):
    short = {"input_ids": [5, 6, 7]}
    plan = planned([FORMS["ms-swift"], short], max_length=length, truncation_side=side, overlong="truncate")
    assert sum(bool(each.images) for each in sequences(plan)) == kept == len(sequences(plan)) - 1
    assert plan.data.reports[0].counts.get(counts.DROPPED_IMAGE, 0) == 1 - kept


@pytest.mark.parametrize("family", ON_BOTH + ON_TORCH)
def test_an_images_tokens_are_never_targets(family, planned):
    for sequence in sequences(planned(mixed_rows(), family, assistant_only_loss=False)):
        is_image = sequence.keyed_ids < 0
        assert is_image.sum() == sum(placed.image.tokens for placed in sequence.images)
        np.testing.assert_array_equal(sequence.labels[1:] == -100, is_image[1:])


def test_each_turn_has_the_images_before_it(planned):
    turns = [*said("<image>One?")["messages"], *said("<image>Two?")["messages"]]
    plan = planned([{"messages": turns, "images": [picture(0), picture(1)]}], split_turns=True)
    assert [len(sequence.images) for sequence in sequences(plan)] == [1, 2]


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5"])
def test_max_image_pixels_lowers_the_tokens(family, planned):
    rows = [said("?", images=[picture(0, (40, 40))])]
    usual, bounded = (
        sequences(planned(rows, family, max_image_pixels=n))[0].images[0].image for n in (None, 256)
    )
    assert bounded.tokens == 4 < usual.tokens


def test_the_cache_has_no_pixels_and_notices_a_changed_image(planned, tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSTUNE_CACHE", str(cache := tmp_path / "cache"))
    rows = runs.write_jsonl(tmp_path / "rows.jsonl", [FORMS["ms-swift"]])
    first = planned(rows)
    with monkeypatch.context() as patch:
        patch.delattr(files, "decode")
        assert planned(rows).data.train.fingerprint == first.data.train.fingerprint

    picture(1).save(tmp_path / "cat.png")
    assert planned(rows).data.train.fingerprint != first.data.train.fingerprint
    with pytest.raises(UserError, match=r"cat\.png has changed"):
        first.vision.pixels(sequences(first)[0].images[0].image)

    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "cat.png").write_bytes(CAT)
    moved = planned(runs.write_jsonl(elsewhere / "rows.jsonl", [FORMS["ms-swift"]]))
    assert moved.data.train.fingerprint == first.data.train.fingerprint

    planned(runs.write_jsonl(tmp_path / "inside.jsonl", [FORMS["OpenAI"]]))
    assert len(list(cache.glob("tokens/*.tokens"))) == 1


def test_kept_features_stay_in_their_bound(planned):
    images = [
        s.images[0].image for s in sequences(planned([said("?", images=[picture(i)]) for i in range(30)]))
    ]
    kept, sizes = KeptFeatures(4 * 100), np.random.default_rng(0).integers(3, 12, len(images))
    for number, image in enumerate(images):
        kept.put(image, np.full(sizes[number], number))
        found = {at: kept.get(each).tolist() for at, each in enumerate(images) if each in kept}
        assert {0, number} <= found.keys() and sum(map(len, found.values())) <= 100
        assert all(values == [at] * sizes[at] for at, values in found.items())


def test_an_image_that_is_expected_again_while_in_the_tower_is_decoded_once(planned):
    (sequence,) = sequences(planned([said("?", images=[picture(0)])]))
    image, processor, kept = sequence.images[0].image, Mock(), KeptFeatures(2**20)
    vision = Vision(processor=processor, freeze_tower=True, freeze_projector=True, kept=kept)
    assert kept.get(image) is None
    vision.pixels(image)
    vision.expect([image])
    kept.put(image, np.zeros(3))
    vision._workers.shutdown()
    assert processor.pixels.call_count == 1


def test_images_are_read_without_torch(vlm, tmp_path):
    (tmp_path / "cat.png").write_bytes(CAT)
    rows = runs.write_jsonl(tmp_path / "rows.jsonl", [FORMS["ms-swift"]])
    script = (
        "import sys; sys.modules['torch'] = None\nfrom crosstune.cli import inspect\n"
        "for model in sys.argv[2:]: inspect.command(['--model', model, '--dataset', sys.argv[1]])"
    )
    shown = subprocess.check_output(
        [sys.executable, "-c", script, rows, *map(vlm, ON_BOTH)], env=os.environ, text=True
    )
    assert shown.count("image 1: 24 x 16 pixels") == 3 and "<|image_pad|>x6" in shown
