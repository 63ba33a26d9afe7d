import json
import re
import shlex
from importlib.metadata import version

import attrs
import pytest

from crosstune import SFTConfig
from crosstune.builtins import COMMANDS as TOPICS

COMMANDS = [name for commands in TOPICS.values() for name in commands]


def test_version(cli):
    assert cli("--version") == (0, f"crosstune {version('crosstune')}\n", "")


def test_help_lists_every_command_once_under_a_topic(cli):
    _, out, _ = cli("--help")
    assert sorted(re.findall(r"^  ([a-z][a-z-]+)  +[A-Z]", out, re.MULTILINE)) == sorted(
        {*COMMANDS, "convert"}
    )
    assert out.index("Before a run:") < out.index("Training:") < out.index("Example:")


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_an_example_that_uses_its_own_flags(cli, command):
    status, out, _ = cli(command, "-h")
    example = re.search(rf"Example:\n  crosstune {command}(.*)", out)
    assert status == 0 and example
    for flag in (word for word in shlex.split(example[1]) if word.startswith("--")):
        assert flag in out.replace(example[0], "")


def test_keys_are_grouped_in_reading_order(cli):
    _, out, _ = cli("train", "--trainer", "classify", "--help")
    titles = re.findall(r"^(\w.*):$", out, re.MULTILINE)
    assert titles[:4] == ["Example", "Run", "Model", "Data"] and titles[-1] == "Classification"
    assert not [title for title in titles if title.endswith("Options")]
    flags = [flag.replace("-", "_") for flag in re.findall(r"^  --([\w-]+)", out, re.MULTILINE)]
    assert sorted(flags) == sorted([*attrs.fields_dict(SFTConfig), "problem_type", "label_names"])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("tr", ["train"]),
        ("train --lora-d", ["--lora-dropout"]),
        ("train config.yaml --seed 1 --max_s", ["--max_steps"]),
        ("train --precision ", ["auto", "fp32", "bf16", "fp16"]),
        ("train --report-to w", ["wandb"]),
        ("train --problem", []),
        ("train --trainer classify --problem", ["--problem-type"]),
        ("train --dataset ", []),
        ("report a --o", ["--output"]),
    ],
)
def test_completion(cli, monkeypatch, line, expected):
    monkeypatch.setenv("_CROSSTUNE_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"crosstune {line}")
    monkeypatch.setenv("COMP_CWORD", str(len(line.split(" "))))
    assert cli()[1].split() == expected


def test_a_mistake_has_a_traceback_only_with_debug(cli):
    status, _, err = cli("train", "--seed", "\x1b[2J")
    assert status == 2 and err.startswith("error: `seed`") and "\x1b" not in err
    assert "Traceback" in cli("train", "--seed", "x", "--debug")[2]


def test_inspect_gives_the_saving_from_shared_prefixes(cli, tiny, tmp_path):
    rows = [{"input_ids": [*range(10, 20), last, last]} for last in (30, 31)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = ["inspect", "--model", tiny, "--dataset", tmp_path / "rows.jsonl"]
    # A sequence's last token predicts nothing, so each needs 11, of which 10 are common.
    assert f"{1 - 12 / 22:.1%} fewer tokens to compute" in cli(*command)[1]
    assert (
        "none, because each sample needs its own dropout"
        in cli(*command, "--lora-r=2", "--lora-dropout=.1")[1]
    )
    assert "none, because `share_prefixes` is false" in cli(*command, "--share-prefixes", "false")[1]
