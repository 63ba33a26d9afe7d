"""The commands, configs and code of the manual run, page by page and in order, on a tiny model.

tests/plugins/test_docs.py runs the two pages on plugins, and tests/test_examples.py the folder `examples`.
"""

import io
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import crosstune
from crosstune.config.files import parse_yaml
from crosstune.testing import tiny_pairs, tiny_rows
from tests import runs
from tests.plugins.fixtures import own_registry  # noqa: F401

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ELSEWHERE = ("plugins.md", "extension-points.md")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("plugins/*/README.md"))]
PAGES = [page.relative_to(ROOT).as_posix() for page in PAGES]

NOT_RUN = {
    "--devices 8": "needs eight devices",
    "--format gguf": "needs llama.cpp, as tools/check_installs.py does",
    "vllm": "needs a server",
    "--image door.jpg|--dataset doors.jsonl": "tests/images gives these commands a model that reads images",
    "name: wandb": "tests/monitor runs the loggers",
    "path: openai/gsm8k": "needs the hub",
    "text_config:": "is for one family",
}
"""A command or a config that has one of these -> why."""

BRIEF = {"max_steps": 1, "eval_max_new_tokens": 2, "sample_max_new_tokens": 2}
ROWS = [row | {"label": True, "score": 4, "city": "Lima"} for row in tiny_rows(10)]
SUMS = [{"question": f"{n} + 1?", "answer": str(n + 1), "label": True, "score": 4} for n in range(20)]
FILES = {
    "chats.jsonl": ROWS,
    "train.jsonl": ROWS,
    "rated.jsonl": [{"prompt": "a", "completion": "b", "label": n % 2 == 0} for n in range(4)],
    "pairs.jsonl": tiny_pairs(4),
    "gsm8k.jsonl": SUMS,
    "test.jsonl": SUMS[:1],
}
OUTPUTS = {
    "docs/commands.md": ["runs/full", "runs/lora"],
    "docs/outputs.md": ["runs/lora"],
    "docs/rewards.md": ["runs/math"],
    "docs/sampling.md": ["out"],
}
"""The runs that a page takes to have been made already."""
CONTEXT = {
    "loss_weights:": {"dataset": "pairs.jsonl"},
    "shop.py:": {"reward_funcs": ["final_number"]},
    "from_scratch:": {"model": "examples/data/gpt2.json", "tokenizer": "examples/data/vocab.txt"},
}
"""What a config that has this text leaves unsaid, or to the reader's own files."""


def blocks(page):
    text = (ROOT / page).read_text("utf-8")
    return re.findall(r"^```(sh|yaml|python)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def is_run(code):
    return not any(re.search(pattern, code) for pattern in NOT_RUN)


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    crosstune.train(model=tiny, dataset=ROWS, backend="torch", lora_r=2, max_steps=1, output_dir=folder)
    return folder


@pytest.fixture
def clone(own_registry, tiny, tmp_path, monkeypatch):  # noqa: F811
    """A folder with the repository's examples, and the files that the manual speaks of."""
    monkeypatch.chdir(tmp_path)
    for folder in (ROOT / "examples", *ROOT.glob("plugins/*/example")):
        shutil.copytree(folder, folder.relative_to(ROOT))
    for folder in (Path(), *Path().glob("plugins/*/example")):
        configs = "".join(file.read_text("utf-8") for file in folder.glob("*.yaml"))
        for name in {MODEL, *re.findall(r"^model: (\S+/\S+)", configs, re.MULTILINE)}:
            shutil.copytree(tiny, folder / name)  # A folder comes before a repository of the same name.
        for name, rows in FILES.items():
            if not (folder / name).exists():
                runs.write_jsonl(folder / name, rows)
    Path("poems.txt").write_text("the pale moon rises.\n")
    Path("shop.py").write_text(
        'def stock(item: str) -> int:\n    """Counts.\n\n    Args:\n        item: A name.\n    """'
    )


def run_command(line, cli, monkeypatch):
    program, *arguments = shlex.split(line, comments=True)
    if program == "cd":
        monkeypatch.chdir(*arguments)
    elif program == "crosstune":
        arguments, file = (arguments[:-2], arguments[-1]) if ">" in arguments else (arguments, None)
        if arguments[0] == "train" and not is_short(arguments[1]):
            arguments += ["--max-steps", "1", "--sample-max-new-tokens", "2"]
        elif arguments[0] in ("generate", "chat", "evaluate"):
            arguments += ["--eval-max-new-tokens" if arguments[0] == "evaluate" else "--max-new-tokens", "2"]
        monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n"))
        status, out, err = cli(*arguments)
        assert status == 0, f"{line}\n{err}"
        if file:
            Path(file).write_text(out, "utf-8")


def is_short(config):
    return Path(config).is_file() and re.search(r"^max_steps: \d$", Path(config).read_text("utf-8"), re.M)


def run_config(code):
    config = {"model": MODEL, "dataset": "gsm8k.jsonl"} | parse_yaml(code)
    for text, keys in CONTEXT.items():
        config |= keys if text in code else {}
    config |= BRIEF
    if "reward_funcs" in config:
        config["max_completion_length"] = 2
    crosstune.train(config, output_dir="fragment", overwrite_output_dir=True)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page) and not page.endswith(ELSEWHERE)])
def test_a_page_runs(page, clone, trained, cli, monkeypatch):
    for folder in OUTPUTS.get(page, ()):
        shutil.copytree(trained, folder)
    prompts = [row["messages"][:1] for row in ROWS[:1]]
    names = {"crosstune": crosstune, "pool": ROWS[:4], "held_out": ROWS[4:5], "prompts": prompts}
    if page == "docs/rewards.md":
        names |= {"learner": crosstune.load(model=MODEL), "rows": [SUMS[0] | {"city": "Lima"}]}
    for language, code in blocks(page):
        if file := re.match(r"# (\w+\.(?:py|yaml))\n", code):
            Path(file[1]).write_text(code, "utf-8")
        elif language == "sh":
            for line in filter(is_run, code.replace("\\\n", "").splitlines()):
                run_command(line, cli, monkeypatch)
        elif language == "python":
            code = re.sub(r"max_new_tokens=\d+", "max_new_tokens=2", code)
            exec(code.replace(".sample(rows)", ".sample(rows, max_new_tokens=2)"), names)
        elif is_run(code):
            run_config(code)
    if page == "README.md":
        on_torch, on_jax = ([step["loss"] for step in runs.steps(Path(out))] for out in ("out", "out-jax"))
        assert on_jax == pytest.approx(on_torch, rel=1e-4) and len(on_torch) == 5


def test_the_demo_asks_before_and_after(clone, cli, monkeypatch, capsys):
    def in_this_process(command, **_):
        brief = ["--max-steps", "1"] if "train" in command else ["--max-new-tokens", "2"]
        status, out, _ = cli(*command[3:], *brief)
        return subprocess.CompletedProcess(command, status, out)

    monkeypatch.setattr(sys, "argv", ["demo.py", "--backend", "torch"])
    monkeypatch.setattr(subprocess, "run", in_this_process)
    runpy.run_path("examples/demo.py")
    assert re.search("before: .*after: ", capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize("page", [*PAGES, "examples/README.md"])
def test_what_a_page_links_to_or_installs_exists(page):
    text, folder = (ROOT / page).read_text("utf-8"), (ROOT / page).parent
    for target, heading in re.findall(r"\]\((?!\w+://)([^)#\s]*)(?:#([\w-]+))?\)", text):
        linked = folder / target if target else ROOT / page
        assert linked.exists()
        if heading:
            titles = re.findall(r"^#+ (.+)", linked.read_text("utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
    for command in re.findall(r"pip install ([^`#\n]+)", text):
        for path, extras in re.findall(
            r"(?<![\w.-])(\.(?:/plugins/[\w-]+)?)(?:\[([\w,]+)\])?(?![\w/])", command
        ):
            project = tomllib.loads((ROOT / path / "pyproject.toml").read_text("utf-8"))["project"]
            assert set(filter(None, extras.split(","))) <= set(project.get("optional-dependencies", ()))
    for script in re.findall(r"python ((?:tools|examples|benchmarks|docs)/\S+\.py)", text):
        assert (ROOT / script).exists()


def test_the_index_lists_every_page_and_plugin():
    index = (ROOT / "README.md").read_text("utf-8")
    assert [page for page in PAGES[1:] if f"({page.removesuffix('/README.md')}" not in index] == []
