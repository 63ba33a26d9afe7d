"""Images, crossed with the trainers, the commands, resuming and several devices."""

import io
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import crosstune
from crosstune import UserError
from crosstune.data.images.processor import ImageProcessor
from tests import runs
from tests.distributed import cluster
from tests.images.models import (
    chat,
    in_tower,
    inputs_of,
    load,
    loss_and_norm,
    mixed_rows,
    picture,
    processor_of,
    target_logprobs,
)

RECIPE = {"batch_size": 2, "max_steps": 4, "learning_rate": 1e-3, "weight_decay": 0.1, "shuffle": False}


@pytest.fixture(scope="module")
def on_disk(tmp_path_factory):
    """In steps of two: one with no image, one with half, and then two with several."""
    folder, rows = tmp_path_factory.mktemp("rows"), mixed_rows()
    rows = [rows[3], chat("Nor here?", "No."), rows[0], rows[3], *rows[1:3], *rows[4:]]
    lines = []
    for row in rows:
        names = [f"{id(image)}.png" for image in row["images"]]
        for name, image in zip(names, row["images"], strict=True):
            image.save(folder / name)
        lines.append({**row, "images": names})
    return runs.write_jsonl(folder / "rows.jsonl", lines)


@pytest.fixture
def decoded(monkeypatch):
    """The keys of the images whose pixels were made."""
    keys, pixels = [], ImageProcessor.pixels

    def counting(self, images):
        keys.extend(image.key for image in images if image.size != (96, 64))  # That is the probe's.
        return pixels(self, images)

    monkeypatch.setattr(ImageProcessor, "pixels", counting)
    return keys


@pytest.mark.parametrize(
    ("family", "first", "second", "keys"),
    [
        ("qwen3_5", "torch", "jax", {"packing": True, "max_length": 100}),
        ("gemma3", "jax", "torch", {"freeze_vision": False, "streaming": True}),
        ("idefics3", "torch", "jax", {"lora_r": 2, "freeze_vision": False, "freeze_projector": False}),
    ],
)
def test_a_run_resumes_on_the_other_backend(family, first, second, keys, vlm, on_disk, tmp_path):
    keys = RECIPE | keys | {"dataset": on_disk, "save_steps": 2}
    whole = runs.train(vlm(family), tmp_path / "whole", first, **keys)
    resume = str(tmp_path / "whole" / "checkpoint-2")
    resumed = runs.train(vlm(family), tmp_path / "resumed", second, resume=resume, **keys)
    runs.assert_same_steps(resumed[-2:], whole[-2:])
    assert runs.weights(tmp_path / "resumed").keys() == runs.weights(tmp_path / "whole").keys()


@pytest.mark.parametrize(
    ("backend", "processes", "layout"),
    [("torch", 2, {"sharding": "none"}), ("torch", 2, {"sharding": "fsdp"}), ("jax", 1, {"devices": 2})],
    ids=["torch-ddp", "torch-fsdp", "jax"],
)
def test_a_device_with_no_image_keeps_in_step(backend, processes, layout, vlm, on_disk, tmp_path):
    keys = RECIPE | {"dataset": on_disk, "freeze_vision": False}
    configs = [runs.settings(vlm("idefics3"), tmp_path / "two", backend, **keys, **layout)]
    cluster.run_well(backend, processes, configs, tmp_path)
    runs.assert_same_steps(
        runs.steps(tmp_path / "two"), runs.train(vlm("idefics3"), tmp_path / "one", **keys)
    )


def test_what_trains_by_default(vlm, on_disk, tmp_path):
    def changed(folder, **keys):
        runs.train(vlm("idefics3"), tmp_path / folder, **RECIPE, **keys)
        before, after = runs.weights(vlm("idefics3")), runs.weights(tmp_path / folder)
        return {name.split(".")[1] for name in before if not np.array_equal(before[name], after[name])}

    assert changed("images", dataset=on_disk) == {"text_model", "connector", "weight"}
    assert changed("text") == {"text_model", "weight"}


def test_a_frozen_tower_sees_each_image_once(backend, vlm, on_disk, decoded, tmp_path):
    keys = RECIPE | {"dataset": on_disk, "lora_r": 2, "max_steps": 8}
    kept = runs.train(vlm("idefics3"), tmp_path / "kept", backend, **keys)
    assert len(decoded) == len(set(decoded)) == 4
    runs.assert_same_steps(kept, runs.train(vlm("idefics3"), tmp_path / "anew", image_cache_gb=0, **keys))
    assert len(decoded) > 12


def test_a_shared_image_runs_once_and_no_other_is_merged(vlm, decoded):
    learner = crosstune.load({"model": vlm("qwen3_5"), "backend": "torch", "share_prefixes": True})
    same, other = mixed_rows()[:2], mixed_rows()[0:3:2]
    shared, apart = learner.step(same), learner.step(other)
    assert len(decoded) == 3
    assert shared.tokens - shared.computed_tokens > 10 + 10 > apart.tokens - apart.computed_tokens


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_the_slower_path_is_right_too(family, vlm, monkeypatch, caplog):
    from crosstune_torch.images import Tower

    monkeypatch.setattr(Tower, "features", lambda self, image, own=Tower.features: own(self, image).flip(0))
    folder, rows = vlm(family), mixed_rows()
    with caplog.at_level("INFO"):
        learner = crosstune.load({"model": folder, "backend": "torch"})
    assert "samples with images run one at a time" in caplog.text

    model, processor = load(folder), processor_of(folder, family)
    inputs = inputs_of(processor, rows[4], prompt=True)
    made = model.generate(**inputs, do_sample=False, max_new_tokens=4)[0, inputs["input_ids"].shape[1] :]
    assert learner.sample(rows[4:5], temperature=0, max_new_tokens=4)[0][0].token_ids == made.tolist()
    result, expected = (
        learner.step(rows),
        loss_and_norm(model, processor, rows, lambda name: not in_tower(name)),
    )
    np.testing.assert_allclose((result.loss, result.grad_norm), expected, rtol=1e-4)


def test_a_prefill_never_ends_inside_an_image(vlm, monkeypatch):
    from crosstune_torch import decoder

    def replies():
        learner = crosstune.load({"model": vlm("gemma3"), "backend": "torch"})
        return np.concatenate([reply.logprobs for (reply,) in learner.sample(mixed_rows(), max_new_tokens=2)])

    whole = replies()
    monkeypatch.setitem(decoder.CPU_SIZES, "prefill_tokens", 13)
    np.testing.assert_allclose(replies(), whole, atol=1e-5)


def test_dpo_compares_replies_to_an_image(backend, vlm):
    folder, rows = vlm("idefics3"), mixed_rows()[:4]
    no = [{"role": "assistant", "content": "No!"}]
    pairs = [
        {"prompt": r["messages"][:1], "chosen": r["messages"][1:], "rejected": no, "images": r["images"]}
        for r in rows
    ]
    learner = crosstune.load({"model": folder, "backend": backend, "trainer": "dpo", "lora_r": 2})
    model, processor = load(folder), processor_of(folder, "idefics3")
    for row, got in zip(rows, learner.logprobs(pairs), strict=True):
        sides = row, {**row, "messages": row["messages"][:1] + no}
        expected = np.concatenate([target_logprobs(model, processor, side).detach() for side in sides])
        np.testing.assert_allclose(got, expected, atol=1e-4)
    losses = [learner.step(pairs, 1e-2).loss for _ in range(2)]
    assert losses[0] == pytest.approx(np.log(2), rel=1e-5) and losses[1] < losses[0]


def test_grpo_trains_on_the_images_that_it_sampled_from(vlm, tmp_path):
    """At first the ratio is 1 only if training sees the sampler's image. A checkpoint holds them too."""
    rows = [{"prompt": row["messages"][:1], "images": row["images"]} for row in mixed_rows()[:4]]
    keys = {"trainer": "grpo", "dataset": rows, "batch_size": 8, "num_generations": 2, "max_steps": 2}
    keys |= {"max_completion_length": 3, "num_iterations": 2, "epsilon": 1e-3, "save_steps": 1, "lora_r": 2}

    def first_id(completion_ids, images, **_):
        assert sorted(map(len, images)) == [0, 0] + [1] * 6
        return [ids[0] / 100 for ids in completion_ids]

    whole = runs.train(vlm("qwen3_5"), tmp_path / "whole", reward_funcs=[first_id], **keys)
    assert whole[0]["clip_ratio"] == 0 < whole[1]["clip_ratio"]
    resume = str(tmp_path / "whole" / "checkpoint-1")
    resumed = runs.train(
        vlm("qwen3_5"), tmp_path / "rest", "jax", reward_funcs=[first_id], resume=resume, **keys
    )
    runs.assert_same_steps(resumed[-1:], whole[-1:])


def test_a_stream_says_what_to_set_for_a_late_image(vlm, on_disk, tmp_path, monkeypatch):
    monkeypatch.setattr("crosstune.data.feeds.stream.WINDOW_ROWS", 1)
    keys = RECIPE | {"dataset": on_disk, "streaming": True, "batch_size": 1}
    with pytest.raises(UserError, match=r"line 3.*set `freeze_projector`"):
        runs.train(vlm("idefics3"), tmp_path / "refused", **keys)
    assert len(runs.train(vlm("idefics3"), tmp_path / "told", freeze_projector=False, **keys)) == 4


def test_the_commands(cli, vlm, on_disk, tmp_path, monkeypatch):
    out, merged, family = tmp_path / "out", tmp_path / "merged", "qwen3_5"
    common = ["--model", vlm(family), "--backend", "torch", "--dataset", on_disk, "--max-image-pixels", "256"]
    common += ["--lora-r", "2", "--freeze-vision", "false", "--freeze-projector", "false"]
    assert cli("plan", *common)[0] == 0
    scored = ["--eval-dataset", on_disk, "--eval-reward-funcs", "exact_match", "--eval-max-new-tokens", "2"]
    status, _, err = cli(
        "train", *common, *scored, "--max-steps", "1", "--learning-rate", "0.03", "--output-dir", out
    )
    assert status == 0, err
    status, scores, err = cli("evaluate", "--model", out, "--eval-dataset", on_disk, "--backend", "torch")
    assert json.loads(scores)["eval_loss"] == pytest.approx(runs.lines(out)[-1]["eval_loss"], rel=1e-5), err
    assert cli("export", out, "--output-dir", merged)[0] == 0

    # The output's processor scales images as training did.
    picture(0, (40, 16)).save(image := tmp_path / "a.png")
    inputs = inputs_of(processor := processor_of(merged, family), mixed_rows()[0], prompt=True)
    assert inputs["image_grid_thw"].prod() <= 16
    made = load(merged).generate(**inputs, do_sample=False, max_new_tokens=6)[
        0, inputs["input_ids"].shape[1] :
    ]
    expected, asking = (
        processor.decode(made, skip_special_tokens=True),
        ["--model", out, "--max-new-tokens", "6"],
    )
    assert cli("generate", *asking, "--prompt", "What is it?", "--image", image)[1] == expected + "\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"/image {image}\nWhat is it?\n"))
    assert cli("chat", *asking)[1] == expected + "\n"
    assert (
        json.loads(cli("generate", *asking, "--dataset", on_disk)[1].splitlines()[2])["token_ids"]
        == made.tolist()
    )


def test_the_example_runs(vlm, tmp_path):
    """docs/performance.md has what the real model learns."""
    config = runpy.run_path(Path(__file__).parents[2] / "examples" / "shapes.py")["CONFIG"]
    assert not any(row in config["dataset"] for row in config["eval_dataset"])
    little = {"max_steps": 1, "eval_dataset": config["eval_dataset"][:2], "eval_max_new_tokens": 1}
    run = crosstune.train(config | little, model=vlm("idefics3"), backend="torch", output_dir=tmp_path)
    assert run.evaluation["eval_rewards/exact_match"] == 0
