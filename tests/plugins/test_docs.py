"""The code, configs and commands of the plugin guide and reference are run as they are printed."""

import json
import re
import runpy
import shlex
import tomllib
from pathlib import Path

import numpy as np
import pytest

import crosstune
from crosstune.config.files import parse_yaml
from crosstune.testing import check_backend, check_collator, check_packer, tiny_model, tiny_rows

pytestmark = pytest.mark.usefixtures("own_registry")

DOCS = Path(__file__).parents[2] / "docs"


def blocks(text):
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


SECTIONS = {
    section.partition("\n")[0]: dict(blocks(section))
    for section in (DOCS / "extension-points.md").read_text(encoding="utf-8").split("\n## ")
    if blocks(section)
}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("chats.jsonl").write_text("\n".join(json.dumps(row | {"stars": 4}) for row in tiny_rows(4)))
    Path("capitals.arrows").write_text("Peru => Lima\nChad => N'Djamena\n")


def losses(out):
    lines = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
    return [line["loss"] for line in lines if "loss" in line]


def test_the_guide(cli, tiny):
    text = (DOCS / "plugins.md").read_text(encoding="utf-8")
    found = blocks(text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny)))
    for language, code in found:
        if language != "sh":
            with Path(re.match(r"# ([\w.]+)", code)[1]).open("a") as file:
                file.write(code)
    for command in "".join(code for language, code in found if language == "sh").splitlines():
        status, _, err = cli(*shlex.split(command)[1:])
        assert status == 0, err
    runpy.run_path("test_focal.py")["test_rated_focal"]()
    assert losses("out-jax") == pytest.approx(losses("out"), rel=1e-4)


@pytest.fixture
def train(tiny):
    def run(out, section=None, **changes):
        config = {"model": tiny, "dataset": "chats.jsonl", "backend": "torch", "precision": "fp32"}
        if section:
            Path("example.py").write_text(SECTIONS[section]["python"])
            config |= parse_yaml(SECTIONS[section].get("yaml", "{}")) | {"plugins": ["example.py"]}
        crosstune.train(config | changes, output_dir=out, max_steps=2, learning_rate=1e-3)
        return losses(out)

    return run


@pytest.mark.parametrize(
    "section", sorted(set(SECTIONS) - {"JAX model family", "Optimizer", "Exporter", "Command"})
)
def test_the_reference(section, train, capsys):
    found = train("out", section)
    assert found[1] < found[0]
    if section not in ("Trainer", "Transform", "Source"):
        assert found == pytest.approx(train("plain"), rel=1e-5)
    if section == "Packer":
        check_packer({"name": "at_most", "samples": 2})
    elif section == "Collator":
        check_collator("powers_of_two")
    elif section == "Attention":
        assert "warning" not in capsys.readouterr().err  # A kernel that fails its check is replaced.
    elif section == "Backend":
        check_backend("strict")
    elif section.startswith("Hooks"):
        assert re.search(r"^2 5\.\d+\nsaved .*checkpoint-2$", capsys.readouterr().out, re.MULTILINE)


def test_the_command(install, site, cli, tiny):
    text = (DOCS / "extension-points.md").read_text(encoding="utf-8").partition("\n## Command\n")[2]
    (_, command), (_, plugin), (_, toml) = blocks(text)[:3]
    ((group, points),) = tomllib.loads(toml)["project"]["entry-points"].items()
    (site / "acme_score.py").write_text(command)
    install(points["acme"], plugin, f"[{group}]\nacme = {points['acme']}\n")
    assert "Print each row's log-probability." in cli("--help")[1]
    status, out, err = cli("score", "chats.jsonl", "--model", tiny)
    assert status == 0, err
    expected = [each.sum() for each in crosstune.load(model=tiny).logprobs(tiny_rows(4))]
    assert list(map(float, out.split())) == pytest.approx(expected)


def test_the_exporter(install, cli, tiny):
    install("acme_npz", SECTIONS["Exporter"]["python"], "[crosstune]\nacme = acme_npz\n")
    status, _, err = cli("export", tiny, "--output-dir", "out", "--format", "npz")
    assert status == 0, err
    assert np.load("out/model.npz")["model.norm.weight"].dtype == np.float16
    assert 'numpy.load("model.npz")' in Path("out/README.md").read_text()


def test_the_optimizer_is_the_same_on_both_backends(train):
    on_torch, on_jax = (train(b, "Optimizer", backend=b, weight_decay=10) for b in ("torch", "jax"))
    assert on_jax == pytest.approx(on_torch, rel=1e-5) and on_torch[1] != pytest.approx(train("adamw")[1])


def test_the_model_family_trains_as_transformers_own(train):
    config = tiny_model("granite") / "config.json"
    changes = {"model_type": "granite", "embedding_multiplier": 3.0, "attention_multiplier": 0.1}
    config.write_text(json.dumps(json.loads(config.read_text()) | changes | {"architectures": None}))
    on_torch, on_jax = (train(b, "JAX model family", backend=b, model="granite") for b in ("torch", "jax"))
    assert on_jax == pytest.approx(on_torch, rel=1e-4)
