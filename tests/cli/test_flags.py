import pytest

from crosstune import UserError
from crosstune.cli.flags import parse_flags


@pytest.mark.parametrize(
    ("arguments", "flags"),
    [
        (["--max-steps", "3", "--lora_r=4"], {"max_steps": "3", "lora_r": "4"}),
        (["--packing", "--shuffle", "false"], {"packing": True, "shuffle": "false"}),
        (["--max-steps", "-1"], {"max_steps": "-1"}),
        (["--dataset", "a.csv", "b.csv"], {"dataset": ["a.csv", "b.csv"]}),
        (["--columns", "{prompt: q}", "--tags", "[a, b]"], {"columns": {"prompt": "q"}, "tags": ["a", "b"]}),
        (["--lora-r", "null"], {"lora_r": None}),
        (["--prompt", "[INST]", "--system=a=b"], {"prompt": "[INST]", "system": "a=b"}),
        (["--pad_token", "[PAD]"], {"pad_token": "[PAD]"}),
        (["--seed", "1", "--seed", "2"], {"seed": "2"}),
    ],
)
def test_flags(arguments, flags):
    assert parse_flags(arguments) == (None, flags)


def test_the_file_comes_first_or_as_trl_takes_it():
    assert parse_flags(["a.yaml", "--seed", "1"]) == parse_flags(["--seed", "1", "--config", "a.yaml"])
    assert parse_flags(["a.yaml"]) == ("a.yaml", {})


@pytest.mark.parametrize(
    "arguments", [["a.yaml", "b.yaml"], ["a.yaml", "--config", "b.yaml"], ["-x"], ["--columns", "{a: [}"]]
)
def test_a_malformed_command_line_is_refused(arguments):
    with pytest.raises(UserError):
        parse_flags(arguments)
