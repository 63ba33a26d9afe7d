"""The vLLM client, against a mock on loopback that samples with transformers and PEFT."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from crosstune import UserError

SENT = {
    "model",
    "prompt",
    "max_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "seed",
}
SENT |= {"stop_token_ids", "logprobs", "return_token_ids"}


class Mock:
    def __init__(self, base):
        self.base, self.adapters, self.names, self.requests = base, {}, [], []
        self.offset, self.processed, self.faults = 0.0, False, []
        self.lock, self.ended = threading.Lock(), threading.Event()

    def load_lora_adapter(self, lora_name, lora_path, load_inplace):
        from peft import PeftModel
        from transformers import AutoModelForCausalLM

        self.names.append(lora_name)
        self.adapters[lora_name] = PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(self.base), lora_path
        )

    def unload_lora_adapter(self, lora_name):
        del self.adapters[lora_name]

    def completions(self, **request):
        import torch

        assert request.keys() <= SENT and request["return_token_ids"] and request["logprobs"] == 0
        self.requests.append(request)
        generator, ids, logprobs = torch.Generator().manual_seed(request.get("seed", 0)), [], []
        stops = request.get("stop_token_ids", ())
        while len(ids) < request["max_tokens"] and not (ids and ids[-1] in stops):
            raw = (
                self.adapters[request["model"]](torch.tensor([request["prompt"] + ids]))
                .logits[0, -1]
                .detach()
            )
            scores = raw / request["temperature"]
            if request["top_k"]:
                scores[scores < scores.topk(request["top_k"]).values[-1]] = -torch.inf
            ids.append(torch.multinomial(scores.softmax(0), 1, generator=generator).item())
            logprobs.append((scores if self.processed else raw).log_softmax(0)[ids[-1]].item() + self.offset)
        reason = "stop" if ids[-1] in stops else "length"
        return {
            "choices": [{"token_ids": ids, "logprobs": {"token_logprobs": logprobs}, "finish_reason": reason}]
        }


@pytest.fixture
def server(talker, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "made-up")
    mock = Mock(talker)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body, route = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.path[4:]
            assert self.headers["Authorization"] == "Bearer made-up"
            with mock.lock:
                fault = mock.faults.pop(0)[1] if mock.faults and mock.faults[0][0] == route else None
                if route == "completions" and body["model"] not in mock.adapters:
                    fault = 404
                answer = getattr(mock, route)(**body) if fault is None else fault
            if fault in ("hang", "drop"):
                mock.ended.wait(60 if fault == "hang" else 0)
                return
            self.send_response(fault if isinstance(fault, int) else 200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        mock.keys = {"use_vllm": True, "vllm_mode": "server", "lora_r": 2}
        mock.keys["vllm_server_base_url"] = f"http://127.0.0.1:{http.server_port}"
        yield mock
        mock.ended.set()
        http.shutdown()


def test_each_steps_adapter_is_pushed_and_failed_requests_are_sent_again(train, server):
    server.processed = True
    server.faults = [("load_lora_adapter", 503), ("completions", "drop")]
    run = train(max_steps=3, learning_rate=0.05, temperature=0.8, **server.keys)
    # A stale adapter, or other ids, would show as a gap.
    assert max(run["sampling/logprob_gap"]) < 1e-5 and min(run["grad_norm"]) > 0
    assert len(set(server.names)) == 3 and not (
        server.adapters or server.faults or list(run.folder.glob(".crosstune-*[0-9a-f]"))
    )
    assert len({request["seed"] for request in server.requests[1:]}) == 24


def test_the_share_of_masked_weights_is_reported(train, server, caplog):
    server.offset = -0.01
    run = train(max_steps=1, vllm_importance_sampling_clip_max=1.025, beta=1e-9, **server.keys)
    lengths = [len(line["completion_ids"]) for line in run.completions]
    assert run["sampling/logprob_gap"] == pytest.approx([0.01], abs=1e-5)
    assert run["sampling/out_of_bounds"] == pytest.approx([sum(n for n in lengths if n > 2) / sum(lengths)])
    assert "most importance weights are out of bounds" in caplog.text


def test_tools(train, server, toy):
    keys = {"tools": [toy("add")], "chat_template": "chatml", "max_completion_length": 100}
    run = train(max_steps=1, **keys, **server.keys)
    assert any(isinstance(line["completion"], list) for line in run.completions) and len(server.requests) > 8
    assert max(len(line["completion_ids"]) for line in run.completions) <= 100
    assert run["sampling/logprob_gap"][0] < 1e-5


@pytest.mark.parametrize(
    ("faults", "changes", "message"),
    [
        ([], {"temperature": 0.7}, "needs `--logprobs-mode processed_logprobs`"),
        ([], {"top_k": 3, "processed": True}, "need `raw_logprobs`"),
        ([("load_lora_adapter", 404)], {}, "status 404.*--enable-lora"),
        ([("completions", 503)] * 99, {}, "too many 503"),
        (
            [("load_lora_adapter", "hang")] * 2,
            {"vllm_server_timeout": 0.05},
            "timed out.*`vllm_server_timeout`",
        ),
        ([("completions", {"choices": [{"text": "Hi"}]})], {}, "`return_token_ids`"),
        ([], {"lora_r": None}, "needs `lora_r`"),
        ([], {"use_dora": True}, "no DoRA"),
        ([], {"lora_rank_pattern": {"q_proj": 16}}, "rank or alpha pattern"),
    ],
)
def test_what_goes_wrong_is_named(train, server, faults, changes, message):
    server.faults, server.processed = faults, changes.pop("processed", False)
    with pytest.raises(UserError, match=message):
        train(**server.keys | changes, sampler={"name": "vllm", "retries": 1})
