"""Configs that would hang, overflow or mislead get a quick error that says what to write."""

import re

import attrs
import pytest

from crosstune import SFTConfig, UserError
from crosstune.cli.flags import parse_flags
from crosstune.config.files import read_config
from crosstune.config.schema import call_with_options, key_types
from crosstune.config.values import members
from crosstune.data.sources.entries import parse_entries

TYPES = key_types(SFTConfig)


def multiplied(line):
    return "\n".join(
        ["a0: &a0 {x: 1}", *(line.format(n, ", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 8))]
    )


BAD_FILES = {
    "itself.yaml": ("seed: 1\nmodel_overrides: &a {x: [*a]}", "line 2 holds an alias of itself"),
    "merges_itself.yaml": ("model_overrides: &a {<<: *a}", "alias of itself"),
    "lists.yaml": (multiplied("a{0}: &a{0} [{1}]"), "aliases expand"),
    "merges.yaml": (multiplied("a{0}: &a{0} {{<<: [{1}]}}"), "aliases expand"),
    "long_text.yaml": (f"a: &a {'x' * 5000}\nb: [{'*a, ' * 500}]", "aliases expand"),
    "deep.yaml": (f"a: {'[' * 60}{']' * 60}", "nested more than"),
    "deep.json": (f'{{"a": {"[" * 600}{"]" * 600}}}', "nested more than"),
    "deep.toml": (f"{'a.' * 2000}a = 1", "nested more than"),
    "binary.yaml": ("run_name: !!binary aGk=", "binary"),
    "key.yaml": ("? [[a]]\n: 1", "can't be read"),
    "data.jsonl": (f'{{"text": "{"a " * 2**19}"}}', "--dataset"),
    "data.json": (" " * (2**24 + 1), "--dataset"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_file_past_a_limit_is_refused(tmp_path, name):
    text, message = BAD_FILES[name]
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        read_config(tmp_path / name)


def test_a_flag_has_the_same_limits():
    with pytest.raises(UserError, match="alias of itself"):
        parse_flags(["--model-overrides", "{a: &a [*a]}"])


def test_aliases_and_merges_in_proportion_are_read(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "dataset: &d {path: a, split: x}\neval_dataset: {<<: *d, split: y}\nb: *d"
    )
    train = {"path": "a", "split": "x"}
    assert read_config(tmp_path / "a.yaml") == {
        "dataset": train,
        "eval_dataset": train | {"split": "y"},
        "b": train,
    }


@pytest.mark.parametrize("key", [key for key, kind in TYPES.items() if int in members(kind)])
def test_a_whole_number_fits_in_64_bits(key):
    for value in (1e30, "1e30", -1e30, 10**30, str(10**30), 1e19):
        with pytest.raises(UserError, match=f"`{key}` must be a whole number that fits in 64 bits"):
            SFTConfig(**{key: value})


@pytest.mark.parametrize("key", [key for key, kind in TYPES.items() if {int, float} & {*members(kind)}])
def test_a_number_is_finite(key):
    for value in (float("inf"), "-inf", float("nan"), "1e999", 10**400):
        with pytest.raises(UserError, match=f"`{key}` must be"):
            SFTConfig(**{key: value})


def test_numbers_inside_other_values_are_bounded_too():
    def component(size: int):
        return size

    for build in (
        lambda: SFTConfig(mesh={"data": 1e30}),
        lambda: SFTConfig(lora_token_rows=[1e30]),
        lambda: SFTConfig(total_batch_size=2**40, gradient_accumulation_steps=2**40),
        lambda: parse_entries({"path": "a.jsonl", "max_rows": 1e30}),
        lambda: call_with_options(component, {"size": 1e30}, "packer"),
    ):
        with pytest.raises(UserError, match="64 bits"):
            build()


def test_a_seed_may_use_all_64_bits_and_a_float_may_be_large():
    config = SFTConfig(seed=2**64 - 1, max_grad_norm=1e30)
    assert (config.seed, config.max_grad_norm) == (2**64 - 1, 1e30)


def test_a_wrong_item_is_not_blamed_on_its_container():
    with pytest.raises(UserError, match="`mesh` must be a mapping in which each value is a whole number"):
        SFTConfig(mesh={"data": "all"})


def refusal(**keys):
    with pytest.raises(UserError, match="Unknown config key") as caught:
        SFTConfig(**keys)
    return str(caught.value)


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("max_samples", "Use `dataset`, as {path: ..., max_rows: N}."),
        ("val_set_size", "Use `eval_dataset`, as the fraction to hold out."),
        ("lora_rank", "Use `lora_r`."),
        ("micro_batch_size", "Use `per_device_train_batch_size`."),
        ("bos_token", "Use `special_tokens`."),
        ("embedding_lr", "Use `lr_scales`, as {embed_tokens: FACTOR}."),
        ("use_mora", "Use plain LoRA, as there is no MoRA."),
        ("maxSteps", "Did you mean 'max_steps'?"),
        ("sede", "Did you mean 'seed'?"),
        ("warmup_ration", "Did you mean 'warmup_ratio'?"),
        *(
            (key, "`--help` lists the keys.")
            for key in (
                *("adam_beta3", "adam_epsilon2", "orpo_alpha", "kd_alpha"),
                *("use_eaft", "eot_tokens", "skip_special_tokens", "eval_sequence_len"),
            )
        ),
    ],
)
def test_another_tools_key_gets_the_right_hint_or_none(key, hint):
    assert refusal(**{key: 1}) == f"Unknown config key {key!r}. {hint}"


def test_every_hint_names_keys_that_are_accepted():
    from crosstune.compat.hints import INSTEAD

    assert not INSTEAD.keys() & attrs.fields_dict(SFTConfig)
    for key in INSTEAD:
        for name in re.findall(r"`(\w+)`", refusal(**{key: 1})):
            assert name in TYPES or name == "train_on_inputs"


def test_unknown_keys_come_together_and_before_any_notice(capsys):
    message = refusal(
        base_model="m", sequence_len=8, datasets=[{"path": "a", "type": "alpaca"}], optimizer="x"
    )
    assert re.findall(r"key '(\w+)'", message) == ["base_model", "sequence_len"]
    assert capsys.readouterr().err == ""
