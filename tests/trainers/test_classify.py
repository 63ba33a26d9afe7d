import json

import numpy as np
import pytest
import torch
import transformers

import crosstune
from crosstune.trainers.labels import detect_names, detect_problem, encode_label, read_label
from tests import reference, runs

AUTO = transformers.AutoModelForSequenceClassification
TEXTS = [letter * length for length in (3, 9, 5, 14) for letter in "abc"]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return reference.save_family(tmp_path_factory.mktemp("bert"), "bert", transformers.AutoModel)


def predict(cli, folder, rows, *flags):
    status, out, err = cli(
        "predict", "--model", folder, "--dataset", runs.write_jsonl(folder / "in.jsonl", rows), *flags
    )
    assert status == 0, err
    return [json.loads(line) for line in out.splitlines()]


def their_logits(folder, *texts):
    model, tokenizer = reference.load(folder, AUTO), transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        return torch.cat(
            [model(**tokenizer(*each, return_tensors="pt")).logits for each in zip(*texts, strict=True)]
        )


def test_from_a_csv_to_predictions_and_metrics(backend, encoder, tmp_path, cli):
    data = tmp_path / "train.csv"
    data.write_text("Text,Topic\n" + "".join(f"{text},is {text[0]}\n" for text in TEXTS))
    out = tmp_path / "out"
    test = [{"text": text, "label": f"is {label}"} for text, label in zip(TEXTS[:4], "abaa", strict=True)]
    changes = {
        "dataset": data,
        "eval_dataset": test,
        "max_steps": 30,
        "learning_rate": 5e-3,
        "disable_dropout": True,
    }
    runs.train(encoder, out, backend, trainer="classify", **changes)

    got = predict(cli, out, [{"text": text} for text in TEXTS], "--backend", backend)
    assert [each["label"] for each in got] == [f"is {text[0]}" for text in TEXTS]
    runs.assert_close([each["score"] for each in got], their_logits(out, TEXTS).softmax(-1).amax(-1))
    assert reference.load(out, AUTO).config.id2label == {0: "is a", 1: "is b", 2: "is c"}
    # Predicted a, b, c, a against a, b, a, a: F1 is 4/5 for a, 1 for b and 0 for c.
    scores = runs.lines(out)[-1]
    assert (scores["eval_accuracy"], scores["eval_macro_f1"]) == pytest.approx((0.75, 0.6))
    again = crosstune.evaluate(trainer="classify", model=out, dataset=test, batch_size=3)
    assert {"step": 30, **again} == pytest.approx(scores, rel=1e-4)


@pytest.mark.parametrize("problem", ["regression", "multi_label_classification"])
def test_scores_and_label_sets_on_pairs_have_the_loss_of_transformers(
    backend, problem, encoder, tmp_path, cli
):
    labels = [0.5, -1, 2.25] if problem == "regression" else [["x"], ["x", "y"], []]
    rows = [
        {"text": a, "text_pair": b, "label": label}
        for a, b, label in zip(TEXTS, TEXTS[5:], labels, strict=False)
    ]
    changes = {"dataset": rows, "learning_rate": 0.0, "max_steps": 1, "disable_dropout": True}
    (got,) = runs.train(encoder, tmp_path, backend, trainer="classify", **changes)

    assert reference.load(tmp_path, AUTO).config.problem_type == problem
    logits, predicted = their_logits(tmp_path, TEXTS[:3], TEXTS[5:8]), predict(cli, tmp_path, rows)
    if problem == "regression":
        expected = torch.nn.functional.mse_loss(logits[:, 0], torch.tensor(labels))
        runs.assert_close([each["score"] for each in predicted], logits[:, 0])
        assert got["mse"] == got["loss"]
    else:
        expected = torch.nn.functional.binary_cross_entropy_with_logits(
            logits, torch.tensor([[1.0, 0], [1, 1], [0, 0]])
        )
        assert [each["label"] for each in predicted] == [
            [n for n, x in zip("xy", row, strict=True) if x > 0] for row in logits
        ]
    assert got["loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_a_decoder_scores_long_packed_texts_that_hold_the_pad_token(backend, tmp_path, cli):
    base, pad = reference.save_family(tmp_path / "base", "llama"), "<|im_end|>"
    generator = np.random.default_rng(0)
    long = ["".join(generator.choice(list("abcdef "), length)) for length in (3000, 2100)]
    texts = [long[0] + pad + "x", pad.join([long[1][:900], long[1][900:]]) + pad, f"a{pad}b", f"a{pad}c", "b"]
    rows = [{"text": text, "label": index % 2} for index, text in enumerate(texts)]
    runs.train(base, tmp_path / "out", trainer="classify", dataset=rows[2:], max_steps=2)
    got = predict(cli, tmp_path / "out", rows, "--backend", backend, "--micro-batch-tokens", 8192)
    runs.assert_close(
        [each["score"] for each in got], their_logits(tmp_path / "out", texts).softmax(-1).amax(-1)
    )
    assert got[2]["score"] != got[3]["score"]


@pytest.mark.parametrize(("side", "kept"), [("right", "abcd"), ("left", "wxyz")])
def test_which_end_of_a_long_text_goes(side, kept, encoder, tmp_path, cli):
    runs.train(
        encoder,
        tmp_path,
        trainer="classify",
        dataset=[{"text": t, "label": t[0]} for t in TEXTS],
        max_steps=1,
    )
    cut, short = predict(
        cli,
        tmp_path,
        [{"text": "abcd and wxyz"}, {"text": kept}],
        "--max-length",
        4,
        "--truncation-side",
        side,
    )
    assert cut == pytest.approx(short)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"eval_dataset": [{"text": "a", "label": "refunds"}]},
            "'refunds' is not among the 2.*Did you mean 'refund'",
        ),
        ({"dataset": [{"text": "a", "x": 1, "y": 2}]}, "columns: {label: NAME}"),
        ({"dataset": [{"text": "a", "label": 1}]}, "two different labels"),
        ({"dataset": [{"text": "a", "label": "0.5"}, {"text": "a", "label": "NA"}]}, "mix numbers"),
        ({"dataset": [{"text": "a", "label": "0,5"}, {"text": "a", "label": "1"}]}, "comma"),
        ({"trainer": "sft"}, "an encoder. Use `trainer: classify`"),
    ],
)
def test_label_mistakes(changes, message, encoder, tmp_path):
    rows = [{"text": "a", "label": "refund"}, {"text": "b", "label": "card"}]
    with pytest.raises(crosstune.UserError, match=message):
        runs.train(encoder, tmp_path, **{"trainer": "classify", "dataset": rows, **changes})


@pytest.mark.parametrize(
    ("cells", "problem", "names", "first"),
    [
        (["10", "9", "007"], "single_label_classification", ("007", "9", "10"), 2),
        ([1.0, 0.0], "single_label_classification", ("0", "1"), 1),
        (["1.0", "0", "1"], "single_label_classification", ("0", "1"), 1),
        ([True, False], "single_label_classification", ("false", "true"), 1),
        (["3", "0.5"], "regression", ("score",), [3.0]),
        (['["b"]', '["a", "b"]'], "multi_label_classification", ("a", "b"), [0, 1]),
        ([[0, 1, 1], [1, 0, 0]], "multi_label_classification", ("LABEL_0", "LABEL_1", "LABEL_2"), [0, 1, 1]),
        ([[0, 1], [1]], "multi_label_classification", ("0", "1"), [1, 1]),
    ],
)
def test_labels_are_detected(cells, problem, names, first):
    labels = [read_label(cell) for cell in cells]
    assert (detect_problem(labels), detect_names(labels, problem)) == (problem, names)
    assert encode_label(labels[0], problem, names).tolist() == first


@pytest.mark.parametrize("twin", ["Café", "café.", "cafe\u0301", "ｃafé"])
def test_labels_that_look_alike_get_a_warning(twin, caplog):
    assert len(detect_names(["café", "tea"], "single_label_classification")) == 2 and not caplog.text
    assert len(detect_names(["café", twin, "tea"], "single_label_classification")) == 3
    assert ascii(twin) in caplog.text and "tea" not in caplog.text
