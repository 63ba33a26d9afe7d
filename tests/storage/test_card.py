"""The card gets shared, and its advice must work."""

import html
import json
import logging
import re
import shlex

import pytest
import transformers

from crosstune.storage.card import model_card
from crosstune.testing import tiny_model, tiny_rows
from tests import reference, runs

IDS = [*range(5, 25), 2]
ADAPTERS = {
    "plain": {},
    "rows": {"added_tokens": ["<new>"]},
    "modules": {"added_tokens": ["<new>"], "modules_to_save": ["embed_tokens", "norm"]},
    "overrides": {"model_overrides": {"rope_theta": 3.0}},
    "classifier": {"trainer": "classify", "label_names": ["a", "b", "c"], "added_tokens": ["<new>"]},
}


@pytest.mark.parametrize("case", ADAPTERS)
def test_the_cards_code_and_command_give_the_trained_model(case, tiny, tmp_path, cli, caplog, monkeypatch):
    changes = ADAPTERS[case]
    row = {"input_ids": [259, *IDS, 259] if "added_tokens" in changes else IDS}
    row |= {"label": 2} if case == "classifier" else {}
    with caplog.at_level(logging.INFO, "crosstune"):
        runs.train(tiny, tmp_path / "out", dataset=[row], eval_dataset=[row], lora_r=2, **changes)
    trained = runs.lines(tmp_path / "out")[-1]["eval_loss"]
    assert ("vLLM" in caplog.text) == (case in ("rows", "modules", "classifier"))
    assert ("README.md" in caplog.text) == (case != "plain")

    code, command = re.findall(r"```\w+\n(.*?)```", (tmp_path / "out/README.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path / "out")
    exec(code, names := {})
    assert cli(*shlex.split(command)[1:])[0] == 0
    auto = transformers.AutoModelForSequenceClassification if case == "classifier" else None
    for model in (names["model"].eval(), reference.load(tmp_path / "merged", auto)):
        assert reference.mean_loss(model, [row]).item() == pytest.approx(trained, rel=1e-4)


@pytest.mark.parametrize(
    ("dataset", "shown"),
    [
        ("https://host/qa.jsonl?sig=SECRET", "https://host/qa.jsonl"),
        ("https://me:SECRET@host/qa.jsonl#SECRET", "https://host/qa.jsonl"),
        ("https://host:81/qa.jsonl?to=me@SECRET", "https://host:81/qa.jsonl"),
        ([{"path": "zip://a.jsonl::ftp://me:SE@CRET@host/a.zip"}], "path: zip://a.jsonl::ftp://host/a.zip"),
        ({"held out": "/downloads/qa.jsonl?sig=SE/CRET"}, "held out: qa.jsonl"),
        ("file:///home/me/qa.jsonl", "qa.jsonl"),
        ("/data/<img src=x onerror=f()>.csv", "&lt;img src=x onerror=f()&gt;.csv"),
        ("a|b\n# ![c](d) `e` _f_ g_h", r"a\|b # !\[c\](d) \`e\` \_f\_ g_h"),
    ],
)
def test_the_card_has_no_secret_and_no_markup(dataset, shown):
    card = model_card(None, {"dataset": dataset}, {}, is_adapter=False)
    assert card.splitlines()[-1] == f"| `dataset` | {shown} |"


def test_names_of_a_base_and_of_metrics_are_text_too():
    card = model_card("/gone/`<b>", {}, {"eval_`<i>_loss": 1.0}, is_adapter=True)
    assert html.escape("<b>") in card and not re.search("<[bi]>|/gone|base_model", card)


def test_nothing_that_is_uploaded_has_a_secret_or_a_local_path(tmp_path):
    base = tiny_model(tmp_path / "base")
    fields = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(fields | {"_name_or_path": str(tmp_path)}))
    rows = runs.write_jsonl(tmp_path / "qa.jsonl?sig=SECRET.jsonl", tiny_rows(2))
    runs.train(base, tmp_path / "out", dataset=rows, max_steps=1, save_steps=0)
    own = {"run.yaml", "data_summary.json", "metrics.jsonl"}
    for file in (file for file in (tmp_path / "out").iterdir() if file.name not in own):
        assert b"SECRET" not in file.read_bytes() and bytes(tmp_path) not in file.read_bytes(), file.name


@pytest.mark.parametrize("kind", ["chat", "text", "classifier"])
def test_an_exported_card_s_code_runs_that_kind_of_model(kind, tmp_path, cli, monkeypatch):
    base = tiny_model(tmp_path / "base")
    if kind == "text":
        (base / "chat_template.jinja").unlink()
    elif kind == "classifier":
        transformers.AutoModelForSequenceClassification.from_pretrained(base).save_pretrained(base)
    else:
        (base / "chat_template.jinja").write_text("{{ mood }}")
        (base / "run.yaml").write_text("chat_template_kwargs: {mood: calm}")
    assert cli("export", base, "--output-dir", tmp_path / "plain")[0] == 0
    monkeypatch.chdir(tmp_path / "plain")
    (code,) = re.findall(r"```python\n(.*?)```", (tmp_path / "plain/README.md").read_text(), re.DOTALL)
    exec(code, names := {})
    assert type(names["model"]).__name__.endswith("Classification") == (kind == "classifier")
    assert names["tokenizer"].decode(names["inputs"]["input_ids"][0]) == (
        "calm" if kind == "chat" else "Hello"
    )
