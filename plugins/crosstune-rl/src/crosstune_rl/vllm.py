"""A sampler that asks a vLLM server, with token ids both ways. It has met only a mock of that server."""

import os
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import urllib3

from crosstune import Learner, Reply, UserError, own_value
from crosstune_rl.episodes import Respond

_SETUP = (
    "It needs `--enable-lora`, a high enough `--max-lora-rank`, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, "
    "and to see the sampler's `folder` at the same path."
)


class VLLMSampler:
    """The server reads each step's adapter from `folder`, by default `output_dir`."""

    def __init__(self, config: Any, folder: str | None = None, retries: int = 5, requests: int = 256) -> None:
        if not config.lora_r or config.modules_to_save or config.lora_token_rows:
            raise UserError(
                "vLLM is sent an adapter, so `sampler: vllm` needs `lora_r`, and no `modules_to_save` or new "
                "tokens. The built-in sampler takes any model."
            )
        if own_value(config, "use_dora") or _scales_differ(config):
            raise UserError(
                "vLLM has no DoRA, and many of its versions give every layer the scale of `lora_r` and "
                "`lora_alpha`. Remove `use_dora` and any rank or alpha pattern, or use the built-in sampler."
            )
        if "://" in (folder := folder or config.output_dir):
            raise UserError("vLLM reads adapters from a disk. Set `sampler: {name: vllm, folder: DIR}`.")
        if retries < 0 or requests < 1:
            raise UserError("The sampler's `retries` must be at least 0, and its `requests` at least 1.")
        url = config.vllm_server_base_url or f"http://{config.vllm_server_host}:{config.vllm_server_port}"
        key = os.environ.get("VLLM_API_KEY")
        self._url, self._folder = url.rstrip("/").removesuffix("/v1"), Path(folder).expanduser().absolute()
        self._requests, self._unchecked = requests, config.vllm_importance_sampling_correction
        self._http = urllib3.PoolManager(
            maxsize=requests,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=config.vllm_server_timeout,
            retries=urllib3.Retry(
                retries, backoff_factor=0.5, allowed_methods=None, status_forcelist=[429, 502, 503, 504]
            ),
        )

    def __call__(self, learner: Learner, prompts: Any, respond: Respond | None, **rules: Any) -> Any:
        if any(min(ids) < 0 for ids in prompts):
            raise UserError("`sampler: vllm` sends no images. Remove it: the built-in sampler takes them.")
        # The server's prefix cache knows an adapter by its name, so new weights need a new one.
        name = learner.on_main(lambda: f"crosstune-{uuid.uuid4().hex}")
        learner.save(folder := self._folder / f".{name}")

        def sample() -> list[Any]:
            with ExitStack() as stack:
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
                # With `load_inplace`, a retry of a request that did arrive is no error.
                self._post("load_lora_adapter", lora_name=name, lora_path=str(folder), load_inplace=True)
                stack.callback(self._unload, name)
                self._check_logprobs(name, prompts[0], rules)
                threads = ThreadPoolExecutor(self._requests, "crosstune-vllm")
                stack.callback(threads.shutdown, wait=False, cancel_futures=True)
                request = rules | {"model": name, "stop_token_ids": learner.stop_ids}
                return list(threads.map(partial(self._turns, learner, respond, request), enumerate(prompts)))

        return [[_reply(learner, **turn) for turn in turns] for turns in learner.on_main(sample)]

    def _turns(self, learner: Learner, respond: Respond | None, rules: Any, numbered: Any) -> Any:
        (index, ids), request, turns = numbered, dict(rules), list[dict[str, Any]]()
        limit = len(ids) + request.pop("max_new_tokens")
        while True:
            seed = int(np.random.default_rng([rules["seed"], index, len(turns)]).integers(2**31))
            turn = self._complete(request | {"prompt": ids, "max_tokens": limit - len(ids), "seed": seed})
            turns, ids = [*turns, turn], ids + turn["token_ids"]
            if respond is None or turn["finish_reason"] == "length":
                return turns
            response = respond(index, 0, _reply(learner, **turn))
            if response is None or len(ids) + len(response) >= limit:
                return turns
            turn["response_ids"], ids = list(response), ids + list(response)

    def _complete(self, request: dict[str, Any]) -> dict[str, Any]:
        answer = self._post("completions", **request, logprobs=0, return_token_ids=True)
        with suppress(LookupError, TypeError, ValueError):
            (choice,) = answer.json()["choices"]
            ids, reason = choice["token_ids"], choice["finish_reason"]
            logprobs = choice["logprobs"]["token_logprobs"]
            if 0 < len(ids) == len(logprobs) <= request["max_tokens"] and reason in ("stop", "length"):
                return {"token_ids": ids, "logprobs": logprobs, "finish_reason": reason}
        raise UserError(
            "The vLLM server's answer isn't a finished reply with token ids and their log-probabilities. It "
            f"must be recent enough to know `return_token_ids`. It said: {answer.data[:300]!r}"
        )

    def _check_logprobs(self, model: str, prompt: list[int], rules: Any) -> None:
        """The loss's come after the temperature and before cutoffs. A server's, after both or neither."""
        cuts = rules["top_k"] or rules["top_p"] < 1 or rules["min_p"] or rules["repetition_penalty"] != 1
        if self._unchecked and (cuts or rules["temperature"] != 1):
            probe = {"model": model, "prompt": prompt[:1] * 2, "max_tokens": 1, "temperature": 1, "top_k": 1}
            processed = self._complete(probe)["logprobs"] == [0]
            if cuts if processed else rules["temperature"] != 1:
                raise UserError(
                    "The server's log-probabilities can't be compared with the loss's. A `temperature` other "
                    "than 1 needs `--logprobs-mode processed_logprobs`; `top_k`, `top_p`, `min_p` and "
                    "`repetition_penalty` need `raw_logprobs`. For both kinds at once, set "
                    "`vllm_importance_sampling_correction: false`."
                )
        self._unchecked = False

    def _unload(self, name: str) -> None:
        with suppress(UserError):  # The server evicts old adapters itself.
            self._post("unload_lora_adapter", lora_name=name)

    def _post(self, route: str, **body: Any) -> Any:
        where = f"The vLLM server at {self._url.rpartition('@')[2]}"
        try:
            answer = self._http.request("POST", f"{self._url}/v1/{route}", json=body)
        except urllib3.exceptions.HTTPError as error:
            advice = "See `vllm_server_base_url` and `vllm_server_timeout`."
            raise UserError(f"{where} failed: {getattr(error, 'reason', error)}. {advice}") from error
        if answer.status != 200:
            said, advice = answer.data[:300].decode(errors="replace"), _SETUP if "lora" in route else ""
            raise UserError(f"{where} refused /v1/{route} with status {answer.status}: {said} {advice}")
        return answer


def _scales_differ(config: Any) -> bool:
    """Patterns that grow rank and alpha together, as fused experts' do, leave the scale as it is."""
    ranks, alphas = (own_value(config, f"lora_{each}_pattern") or {} for each in ("rank", "alpha"))
    if list(ranks) != list(alphas) or (ranks and config.use_rslora):
        return True
    return any(alphas[key] * config.lora_r != config.lora_alpha * rank for key, rank in ranks.items())


def _reply(learner: Learner, token_ids: list[int], logprobs: list[float | None], **fields: Any) -> Reply:
    spoken = token_ids[:-1] if token_ids[-1] in learner.stop_ids else token_ids
    text = learner.tokenizer.decode(spoken, skip_special_tokens=True)
    return Reply(text, token_ids, np.array(logprobs, np.float32), **fields)
