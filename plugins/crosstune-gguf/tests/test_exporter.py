"""All that lies around llama.cpp's converter, with a stand-in that records what it is given."""

import json
from pathlib import Path

import pytest
from tokenizers import processors

from crosstune.testing import tiny_model, tiny_tokenizer

STAND_IN = """
import json, pathlib, sys
model, _, file, *flags = sys.argv[1:]
fields = json.loads(pathlib.Path(model, "tokenizer_config.json").read_text())
pathlib.Path(file).write_text(json.dumps({"flags": flags, **fields}))
"""


@pytest.fixture
def export(cli, monkeypatch, tmp_path):
    (script := tmp_path / "convert_hf_to_gguf.py").write_text(STAND_IN)
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    tiny_model("model")
    return lambda *flags: cli("export", "model", "--output-dir", "My Model", "--format", "gguf", *flags)


def written(outtype="f16"):
    return json.loads(Path(f"My Model/my-model-{outtype}.gguf").read_text())


def modelfile():
    return Path("My Model/Modelfile").read_text()


def test_it_writes_one_gguf_a_modelfile_and_a_card(export):
    assert export()[0] == 0
    assert {path.name for path in Path("My Model").iterdir()} == {
        "my-model-f16.gguf",
        "Modelfile",
        "README.md",
    }
    assert written()["flags"] == ["--outtype", "f16", "--model-name=my-model"]
    assert modelfile().startswith(
        'FROM ./my-model-f16.gguf\nTEMPLATE """{{ if .System }}<|im_start|>system\n'
    )
    assert modelfile().endswith('"""\nPARAMETER stop "<|im_end|>"\n')
    card = Path("My Model/README.md").read_text()
    assert "library_name: gguf" in card and "llama-server --model my-model-f16.gguf --jinja" in card


def test_exporting_again_replaces_only_its_own_files(export):
    export()
    Path("My Model/README.md").write_text("mine")
    Path("My Model/my-model-q8_0.gguf").write_text("stale")
    assert "not empty" in export("--dtype", "q8_0")[2]
    assert export("--dtype", "q8_0", "--overwrite-output-dir")[0] == 0
    assert written("q8_0")["flags"][1] == "q8_0" and "FROM ./my-model-q8_0.gguf" in modelfile()
    assert written("f16") and Path("My Model/README.md").read_text() == "mine"


@pytest.mark.parametrize("template_has_bos", [True, False])
def test_a_chat_has_the_bos_and_the_stops_that_it_was_trained_with(template_has_bos, export):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "<|endoftext|>"})
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    tokenizer.chat_template = ("{{ bos_token }}" if template_has_bos else "") + tokenizer.chat_template
    tokenizer.save_pretrained("model")
    Path("model/generation_config.json").write_text('{"eos_token_id": [0, 2]}')
    assert export()[0] == 0
    assert (written()["add_bos_token"], written()["eos_token"]) == (template_has_bos, "<|im_end|>")
    assert "<s>" not in modelfile() and 'stop "<|endoftext|>"\nPARAMETER stop "<|im_end|>"' in modelfile()


def test_a_model_with_no_template_gets_its_prompt_as_it_is(export):
    Path("model/chat_template.jinja").unlink()
    assert export()[0] == 0 and 'TEMPLATE """{{ .Prompt }}"""' in modelfile()


def test_a_template_that_go_s_can_t_follow_is_left_out_with_a_warning(export):
    Path("model/chat_template.jinja").write_text(
        "{% for m in messages %}{{ loop.index }}. {{ m.content }} {% endfor %}"
    )
    status, _, err = export()
    assert status == 0 and "has no TEMPLATE" in err and "TEMPLATE" not in modelfile()


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        ("import no_such_module", [], "crosstune-gguf[converter]"),
        ("raise SystemExit('Model X is not supported')", [], "A newer llama.cpp"),
        ("", [], "wrote no model (exit status 0)"),
        (None, [], "not on the PATH"),
        (STAND_IN, ["--format", "{name: gguf, converter: nowhere}"], "not at nowhere"),
        (STAND_IN, ["--dtype", "q4_0"], "one of fp16, q8_0, bf16, fp32, auto"),
    ],
)
def test_a_failure_is_explained_and_leaves_nothing(script, flags, message, export):
    file = Path("convert_hf_to_gguf.py")
    file.unlink() if script is None else file.write_text(script)
    status, _, err = export(*flags)
    assert status == 2 and message in " ".join(err.split()) and not Path("My Model").exists()


def test_the_converter_may_be_named_by_its_folder(export, monkeypatch):
    monkeypatch.setenv("PATH", "nowhere")
    assert export("--format", "{name: gguf, converter: .}")[0] == 0


def test_a_classifier_is_refused(export):
    config = Path("model/config.json")
    config.write_text(config.read_text().replace("ForCausalLM", "ForSequenceClassification"))
    assert "this is a classifier" in export()[2]
