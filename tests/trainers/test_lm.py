import json
import math
import shutil

import pytest
import transformers

from crosstune.config.files import read_config
from tests import reference, runs

SPECIAL = {"unk_token": "<unk>", "sep_token": "<sep>", "pad_token": "<pad>", "mask_token": "<mask>"}
SPECIAL |= {"bos_token": "<s>", "cls_token": "</s>", "eos_token": "</s>"}
VERSES = ["山高水長，風輕雲淡。", "花開鳥鳴，月明星稀。"]


@pytest.fixture
def inputs(tmp_path):
    """A GPT-2 config with no family, a BERT vocabulary that lacks a character, and text saved on Windows."""
    (tmp_path / "config.json").write_text(
        '{"n_embd": 32, "n_head": 2, "n_layer": 9, "n_positions": 32, "vocab_size": 20}'
    )
    entries = ["[PAD]", "[UNK]", "\u2028", *sorted(set("".join(VERSES)) - {"稀"})]
    (tmp_path / "vocab.txt").write_text("\n".join(entries) + "\n", encoding="utf-8")
    (tmp_path / "poems.txt").write_bytes("\r\n\r\n".join(VERSES).encode("utf-8-sig"))
    return {
        "trainer": "lm",
        "from_scratch": True,
        "model_type": "gpt2",
        "model_overrides": {"n_layer": 2},
        "tokenizer": tmp_path / "vocab.txt",
        "special_tokens": SPECIAL,
        "dataset": tmp_path / "poems.txt",
        "disable_dropout": True,
    }


def test_from_a_bare_config_to_verse_that_stops(backend, inputs, tmp_path, cli):
    changes = {**inputs, "add_missing_characters": True, "max_steps": 50, "eval_dataset": inputs["dataset"]}
    got = runs.train(tmp_path / "config.json", tmp_path / "out", backend, **changes)
    runs.assert_same_steps(
        got[:1], runs.train(tmp_path / "config.json", tmp_path / "torch", **{**changes, "max_steps": 1})
    )

    scores = runs.lines(tmp_path / "out")[-1]
    assert (
        scores["eval_perplexity"] == pytest.approx(math.exp(scores["eval_loss"]))
        and scores["eval_loss"] < 0.3
    )
    config, tokenizer = (
        reference.load(tmp_path / "out").config,
        transformers.AutoTokenizer.from_pretrained(tmp_path / "out"),
    )
    assert (config.n_layer, config.vocab_size) == (2, len(tokenizer))
    assert [config.bos_token_id, config.eos_token_id, config.pad_token_id] == tokenizer.convert_tokens_to_ids(
        ["<s>", "</s>", "<pad>"]
    )
    assert cli("generate", "--model", tmp_path / "out", "--prompt", "花開")[1] == "鳥鳴，月明星稀。\n"


def test_the_output_may_go_into_the_folder_of_the_inputs(inputs, tmp_path, cli, caplog):
    before = runs.snapshot(tmp_path)
    first = runs.train(tmp_path / "config.json", tmp_path, overwrite_output_dir=True, **inputs)
    assert "稀" in caplog.text and "add_missing_characters" in caplog.text
    assert read_config(tmp_path / "run.yaml")["model"] == str(tmp_path / "config.original.json")
    assert cli("train", tmp_path / "run.yaml", "--overwrite-output-dir")[0] == 0
    assert runs.untimed(runs.steps(tmp_path)) == runs.untimed(first)
    runs.train(tmp_path / "config.json", tmp_path, overwrite_output_dir=True, **inputs)

    before[tmp_path / "config.original.json"] = before.pop(tmp_path / "config.json")
    assert before.items() <= runs.snapshot(tmp_path).items()
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "gpt2"


def test_long_text_is_split_and_loses_no_target(tiny, tmp_path):
    rows = [{"text": "x" * length} for length in (9, 3, 2)]
    bare = {"append_eos": False, "add_special_tokens": False}
    (got,) = runs.train(tiny, tmp_path, trainer="lm", dataset=rows, max_length=4, max_steps=1, **bare)
    assert got["target_tokens"] == 8 + 2 + 1


def test_the_real_poem_files_start_alike_on_both_backends(shared_data, inputs, tmp_path):
    config = shutil.copy(shared_data / "gpt2_chinese_config.json", tmp_path / "gpt2.json")
    inputs |= {"tokenizer": shared_data / "vocab.txt", "dataset": shared_data / "qijue.txt", "max_steps": 2}
    inputs |= {"model_overrides": {"n_layer": 1, "n_embd": 48}, "save_steps": 0}
    on_torch, on_jax = (
        runs.train(config, tmp_path / backend, backend, **inputs) for backend in ("torch", "jax")
    )
    runs.assert_same_steps(on_jax, on_torch)
    assert on_torch[0]["loss"] == pytest.approx(math.log(21134), rel=0.01)
