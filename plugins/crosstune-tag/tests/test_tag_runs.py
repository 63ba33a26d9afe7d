"""Whole runs, against transformers' own token classifier on one row at a time."""

import json
import logging
import re
import shutil
from contextlib import chdir

import numpy as np
import pytest

import crosstune

NAMES = ["O", "B-LOC", "I-LOC", "B-ORG", "I-ORG", "B-PER", "I-PER"]
SETTINGS = {"trainer": "tag", "precision": "fp32", "disable_dropout": True, "label_names": NAMES}


def encoded(tokenizer, row):
    """The ids of the sentence as text, and the token that holds each word's first character."""
    text = " ".join(row["tokens"])
    encoding = tokenizer(text, return_tensors="pt")
    return encoding["input_ids"], [encoding.char_to_token(word.start()) for word in re.finditer(r"\S+", text)]


def alone(folder, rows):
    """The model, each row's logits at its words, and the mean loss over all the words."""
    import torch
    from transformers import AutoModelForTokenClassification, AutoTokenizer

    model, tokenizer = (
        kind.from_pretrained(folder) for kind in (AutoModelForTokenClassification, AutoTokenizer)
    )
    logits, total = [], 0
    for row in rows:
        ids, firsts = encoded(tokenizer, row)
        labels = torch.full_like(ids, -100)
        labels[0, firsts] = torch.tensor([model.config.label2id[tag] for tag in row["tags"]])
        output = model(input_ids=ids, labels=labels)
        logits.append(output.logits[0, firsts].detach().numpy())
        total = total + output.loss * len(firsts)
    return model, logits, total / sum(len(row["tags"]) for row in rows)


def run_card(folder):
    """The variables that the model card's example leaves."""
    variables = {}
    with chdir(folder):
        exec(re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1], variables)
    return variables


def assert_pipeline_agrees(variables, row, prediction):
    from transformers import pipeline

    tag = pipeline(
        "token-classification", variables["model"], tokenizer=variables["tokenizer"], ignore_labels=[]
    )
    by_token = {each["index"]: each for each in tag(" ".join(row["tokens"]))}
    theirs = [by_token[first] for first in encoded(variables["tokenizer"], row)[1]]
    assert prediction["tags"] == [each["entity"] for each in theirs]
    np.testing.assert_allclose(prediction["scores"], [each["score"] for each in theirs], atol=1e-5)


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "gpt2", "llama"])
def test_packed_logits_loss_and_gradient_are_transformers(backend, family, base, sentences, tmp_path, caplog):
    from safetensors.numpy import load_file

    caplog.set_level(logging.INFO, "crosstune")
    # The last row starts as the first does, so a decoder's batch is a prefix tree.
    rows = [*sentences[:3], {name: values[:4] + values[-1:] for name, values in sentences[0].items()}]
    config = SETTINGS | {"model": base(family), "backend": backend, "max_grad_norm": 0, "weight_decay": 0}
    # AdamW's first update is rate * g / (|g| + epsilon), which a large epsilon makes the gradient itself.
    learner = crosstune.load(config, share_prefixes=family in ("gpt2", "llama"), adam_epsilon=1e6)
    learner.save(tmp_path / "before")
    model, logits, loss = alone(tmp_path / "before", rows)
    loss.backward()

    for ours, theirs in zip(learner.logits(rows), logits, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)
    result = learner.step(rows, learning_rate=1e6)
    assert result.loss == pytest.approx(loss.item(), rel=1e-5)
    learner.save(tmp_path / "after")
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("before", "after"))
    assert before.keys() == dict(model.named_parameters()).keys()
    for name, parameter in model.named_parameters():
        np.testing.assert_allclose(before[name] - after[name], parameter.grad, atol=1e-5, err_msg=name)
    assert "one at a time" not in caplog.text


@pytest.mark.parametrize(("family", "lora_r"), [("bert", None), ("bert", 2), ("llama", 2)])
def test_a_run_resumes_on_the_other_backend_and_runs_in_the_pipeline(
    family, lora_r, base, sentences, train, command, tmp_path
):
    config = {
        "model": base(family),
        "dataset": sentences[:6],
        "lora_r": lora_r,
        "max_steps": 3,
        "save_steps": 1,
    }
    config |= {"packing": True, "max_length": 96, "batch_size": 1}
    whole = train("whole", **config)
    resumed = train(**config, backend="jax", resume=tmp_path / "whole" / "checkpoint-1")
    for key in ("loss", "grad_norm", "accuracy", "f1"):
        assert resumed[-1][key] == pytest.approx(whole[-1][key], rel=1e-4)

    (tmp_path / "rows.jsonl").write_text(json.dumps(sentences[7]))
    folders = [tmp_path / "out"]
    if lora_r:
        command("export", tmp_path / "out", "--output-dir", tmp_path / "merged")
        folders.append(tmp_path / "merged")
    line = command(
        "predict", "--model", folders[0], "--dataset", tmp_path / "rows.jsonl", "--precision", "fp32"
    )
    for folder in folders:
        assert_pipeline_agrees(run_card(folder), sentences[7], json.loads(line))


@pytest.fixture(scope="module")
def tagger(base, example, tmp_path_factory):
    """The example's output, from a tiny model that has learned its sentences by heart."""
    folder = shutil.copytree(example, tmp_path_factory.mktemp("run") / "example")
    changes = {"learning_rate": 1e-2, "num_train_epochs": 12, "disable_dropout": True, "precision": "fp32"}
    with chdir(folder):
        crosstune.train("tag.yaml", model=base("roberta"), backend="torch", **changes)
    return folder / "tagger"


def test_the_example_keeps_its_best_f1(tagger, example):
    lines = map(json.loads, (tagger / "metrics.jsonl").read_text().splitlines())
    scores = [line["eval_f1"] for line in lines if "eval_f1" in line]
    again = crosstune.evaluate(model=tagger, dataset=example / "eval.conll", precision="fp32")
    assert again["eval_f1"] == pytest.approx(max(scores))
    assert max(scores) > scores[0]


@pytest.mark.parametrize("max_length", [128, 8])
def test_evaluation_counts_the_entities_that_predict_prints(
    backend, max_length, tagger, example, sentences, command
):
    """In windows of six tokens, many entities span two."""
    flags = ["--model", tagger, "--dataset", example / "train.conll", "--backend", backend]
    flags += ["--precision", "fp32", "--max-length", max_length, "--micro-batch-tokens", 128]
    lines = list(map(json.loads, command("predict", *flags).splitlines()))
    assert [line["tokens"] for line in lines] == [row["tokens"] for row in sentences]
    found = {(at, e["type"], e["start"], e["end"]) for at, line in enumerate(lines) for e in line["entities"]}
    true = {
        (at, row["tags"][span.start()][2:], *span.span())
        for at, row in enumerate(sentences)
        for span in re.finditer("BI*", "".join(tag[0] for tag in row["tags"]))
    }
    same = [
        a == b
        for line, row in zip(lines, sentences, strict=True)
        for a, b in zip(line["tags"], row["tags"], strict=True)
    ]
    scores, right = json.loads(command("evaluate", *flags)), len(found & true)
    assert right > 0
    assert scores["eval_accuracy"] == pytest.approx(np.mean(same))
    assert scores["eval_precision"] == pytest.approx(right / len(found))
    assert scores["eval_recall"] == pytest.approx(right / len(true))
    assert scores["eval_f1"] == pytest.approx(2 * right / (len(found) + len(true)))


def test_predict_splits_text_and_keeps_its_lines(tagger, command, tmp_path):
    (tmp_path / "news.txt").write_text("Pavel (Oslo), e-mail.\n\nSnow\n")
    output = command("predict", "--model", tagger, "--dataset", tmp_path / "news.txt")
    lines = list(map(json.loads, output.splitlines()))
    assert [line["tokens"] for line in lines] == [
        ["Pavel", "(", "Oslo", ")", ",", "e-mail", "."],
        [],
        ["Snow"],
    ]
    assert [len(line["tags"]) for line in lines] == [7, 0, 1]


def test_a_tagger_goes_on_with_its_own_head_unless_the_tags_are_new(
    tagger, sentences, train, tmp_path, caplog
):
    rows = [sentences[4], sentences[9]]  # Only places.
    first = train(model=tagger, dataset=rows, max_steps=1)[0]
    assert first["loss"] == pytest.approx(alone(tagger, rows)[2].item(), rel=1e-4)

    other = [{"tokens": ["Snow", "is", "rare"], "tags": ["NOUN", "VERB", "ADJ"]}]
    first = train("other", model=tagger, dataset=other, max_steps=1)[0]
    assert "its head starts anew" in caplog.text
    assert "accuracy" in first and "f1" not in first
    assert alone(tmp_path / "other", other)[0].config.id2label == {0: "ADJ", 1: "NOUN", 2: "VERB"}


def test_plan_and_verify(base, example, command):
    flags = [
        "--trainer",
        "tag",
        "--model",
        base("llama"),
        "--dataset",
        example / "eval.conll",
        "--batch-size",
        2,
    ]
    assert "VERIFIED" in command("verify", *flags, "--steps", 1, "--backends", "torch")
    assert "parameters" in command("plan", *flags, "--backend", "jax").lower()
