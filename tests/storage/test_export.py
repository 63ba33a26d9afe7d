import base64
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import numpy as np
import peft
import pytest

import crosstune
from crosstune.models.weights import Weights, write_weights
from tests import reference, runs

IDS = list(range(5, 25))


def run_without(modules, *command):
    code = f"import sys; sys.modules.update(dict.fromkeys({modules})); import crosstune.__main__"
    subprocess.run([sys.executable, "-c", code, *command], check=True)


def test_an_adapter_checkpoint_is_merged_with_neither_framework(tiny, tmp_path):
    runs.train(tiny, tmp_path / "out", lora_r=2, save_steps=2)
    command = [
        "export",
        tmp_path / "out/checkpoint-2",
        "--output-dir",
        tmp_path / "merged",
        "--dtype",
        "bfloat16",
    ]
    run_without(["torch", "peft", "jax", "flax"], *command)
    assert Weights.in_folder(tmp_path / "merged").dtypes == {"BF16"}
    adapted = peft.PeftModel.from_pretrained(reference.load(tiny), tmp_path / "out/checkpoint-2")
    runs.assert_close(
        reference.logits(reference.load(tmp_path / "merged"), IDS), reference.logits(adapted, IDS), 2e-2
    )
    assert {path.name for path in (tmp_path / "merged").iterdir()} >= {
        "README.md",
        "tokenizer.json",
        "generation_config.json",
    }


def test_jax_trains_and_saves_with_no_torch(tiny, tmp_path):
    rows = runs.write_jsonl(tmp_path / "rows.jsonl", crosstune.testing.tiny_rows(2))
    flags = ["--model", tiny, "--dataset", rows, "--output-dir", tmp_path / "out", "--max-steps", "1"]
    run_without(["torch", "peft"], "train", *flags)
    assert "backend: jax" in (tmp_path / "out/run.yaml").read_text()
    assert type(reference.load(tmp_path / "out")).__name__ == "LlamaForCausalLM"


def test_a_full_checkpoint_exports_its_weights_and_a_card(tiny, tmp_path, cli):
    runs.train(
        tiny,
        tmp_path / "out",
        dataset=runs.write_jsonl(tmp_path / "chats.jsonl", crosstune.testing.tiny_rows()),
    )
    assert {path.suffix for path in (tmp_path / "out/checkpoint-4").iterdir()} == {".json", ".safetensors"}
    command = ["export", tmp_path / "out/checkpoint-4", "--output-dir", tmp_path / "plain"]
    assert cli(*command)[0] == 0
    runs.assert_same_bits(tmp_path / "plain", tmp_path / "out")
    assert not list((tmp_path / "plain").glob("optimizer*"))
    for folder in ("out", "plain"):
        card = (tmp_path / folder / "README.md").read_text()
        assert all(text in card for text in (tiny.name, "chats.jsonl", "| `learning_rate` | 0.01 |"))
        assert str(tmp_path) not in card
    assert "not empty" in cli(*command)[2]
    (tmp_path / "out/checkpoint-4/model.safetensors").write_bytes(b"")
    assert "damaged" in cli(*command, "--overwrite-output-dir")[2]


def test_an_adapter_that_peft_made_is_merged(tiny, tmp_path, cli):
    reference.torch.manual_seed(0)
    model = peft.get_peft_model(reference.load(tiny), peft.LoraConfig(target_modules=["q_proj", "up_proj"]))
    for name, parameter in model.named_parameters():
        parameter.data += 0.1 * ("lora_B" in name)
    model.save_pretrained(tmp_path / "adapter")
    assert cli("export", tmp_path / "adapter", "--output-dir", tmp_path / "merged")[0] == 0
    runs.assert_close(
        reference.logits(reference.load(tmp_path / "merged"), IDS), reference.logits(model, IDS)
    )


def test_a_tensor_that_transformers_renames_is_merged_through_it(tmp_path, cli):
    base = reference.save_family(tmp_path / "base", "phimoe")
    runs.train(base, tmp_path / "out", lora_r=2, lora_target_modules="q_proj", modules_to_save="router")
    status, _, err = cli("export", tmp_path / "out", "--output-dir", tmp_path / "merged")
    assert status == 0 and "transformers loads the model" in err
    adapted = peft.PeftModel.from_pretrained(reference.load(base), tmp_path / "out").eval()
    runs.assert_close(
        reference.logits(reference.load(tmp_path / "merged"), IDS), reference.logits(adapted, IDS)
    )


def test_sharded_weights_load_in_transformers_and_on_both_backends(backend, tiny, tmp_path):
    folder = crosstune.testing.tiny_model(tmp_path / "sharded")
    (folder / "model.safetensors").unlink()
    write_weights(folder, runs.weights(tiny).items(), shard_bytes=20_000)
    assert len(list(folder.glob("model-*-of-*.safetensors"))) > 2
    np.testing.assert_array_equal(*(reference.logits(reference.load(each), IDS) for each in (folder, tiny)))
    runs.assert_same_steps(runs.train(folder, tmp_path / "a", backend), runs.train(tiny, tmp_path / "b"))


@pytest.fixture
def hub(monkeypatch):
    """The few calls of the Hub's API that an upload makes, served on loopback."""
    received = {}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            reply, status = {}, 200
            if self.path == "/api/repos/create":
                received["repository"] = request = json.loads(body)
                reply, status = (
                    {"url": f"{url}/me/{request['name']}"},
                    401 if request["name"] == "denied" else 200,
                )
            elif "/preupload/" in self.path:
                files = json.loads(body)["files"]
                reply = {
                    "files": [
                        {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files
                    ]
                }
            elif "/commit/" in self.path:
                files = [
                    line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"
                ]
                received.update({file["path"]: base64.b64decode(file["content"]) for file in files})
                reply = {"commitUrl": f"{url}/me/model/commit/0", "commitOid": "0" * 40}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
        monkeypatch.setenv("HF_TOKEN", "made-up")
        yield received
        server.shutdown()


def test_push_to_hub_uploads_the_model_and_no_checkpoint(hub, tiny, tmp_path):
    runs.train(tiny, tmp_path, push_to_hub=True, hub_model_id="me/model")
    assert hub.pop("repository")["name"] == "model"
    assert {"model.safetensors", "config.json", "README.md", "tokenizer.json"} <= hub.keys()
    assert all(content == (tmp_path / name).read_bytes() and "/" not in name for name, content in hub.items())


def test_a_repository_that_is_refused_stops_the_run_before_it_starts(hub, tiny, tmp_path):
    with pytest.raises(crosstune.UserError, match="hf auth login"):
        runs.train(tiny, tmp_path / "out", push_to_hub=True, hub_model_id="me/denied")
    assert not (tmp_path / "out").exists()
