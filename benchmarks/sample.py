"""Sampling speed, side by side with transformers' batched `generate` and its continuous batching.

    python benchmarks/sample.py DATA/gsm8k_test.jsonl

8 prompts get 8 replies each, of up to 256 tokens, at temperature 1 and in fp32. Each contestant runs alone in
a new process, and is warmed up before it is timed. Speed is the replies' own tokens a second.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from jobs import CHAT_MODEL
from limit import flops, matrix_rate

PROMPTS, REPLIES, MOST_TOKENS = 8, 8, 256

Prompts = list[list[int]]
Sample = Callable[[], list[int]]
"""Does the job, and gives each reply's length."""


def with_crosstune(backend: str, prompts: Prompts, seed: int) -> Sample:
    import crosstune

    learner = crosstune.load(model=CHAT_MODEL, backend=backend, precision="fp32")

    def sample(seed: int, most_tokens: int = MOST_TOKENS) -> list[int]:
        groups = learner.sample(prompts, REPLIES, most_tokens, seed=seed)
        return [len(reply.token_ids) for group in groups for reply in group]

    sample(seed, MOST_TOKENS if backend == "jax" else 2)  # jax compiles as the batch shrinks.
    return partial(sample, seed)


def with_generate(prompts: Prompts, seed: int, **settings: Any) -> Sample:
    import torch

    model, rules = _transformers(seed, **settings)
    rows = [torch.tensor(ids) for ids in prompts]
    ids = torch.nn.utils.rnn.pad_sequence(rows, True, -1, padding_side="left")

    def sample(most_tokens: int = MOST_TOKENS) -> list[int]:
        rules.max_new_tokens = most_tokens
        output = model.generate(ids.clamp(min=0), rules, attention_mask=ids >= 0)[:, ids.shape[1] :]
        ends = output == rules.eos_token_id
        return torch.where(ends.any(1), ends.int().argmax(1) + 1, output.shape[1]).tolist()

    sample(2)
    return sample


def with_continuous_batching(prompts: Prompts, seed: int, **settings: Any) -> Sample:
    from transformers import ContinuousBatchingConfig

    model, rules = _transformers(seed)

    def sample(most_tokens: int = MOST_TOKENS) -> list[int]:
        rules.max_new_tokens = most_tokens
        outputs = model.generate_batch(prompts, rules, ContinuousBatchingConfig(**settings)).values()
        return [len(each.generated_tokens) for each in outputs]

    sample(2)
    return sample


def _transformers(seed: int, **settings: Any) -> tuple[Any, Any]:
    import torch
    import transformers

    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
    model.generation_config.update(do_sample=True, top_k=0, num_return_sequences=REPLIES, **settings)
    return model, model.generation_config


CONTESTANTS: dict[str, Callable[[Prompts, int], Sample]] = {
    "generate": with_generate,
    "static": partial(with_generate, cache_implementation="static"),
    "continuous": partial(with_continuous_batching, page_size=32, num_blocks=1024, max_batch_tokens=256),
    "torch": partial(with_crosstune, "torch"),
    "jax": partial(with_crosstune, "jax"),
}
OURS = ("torch", "jax")


def contend(who: str, prompts: Prompts, seed: int) -> dict[str, float]:
    sample = CONTESTANTS[who](prompts, seed)
    start = time.perf_counter()
    lengths = sample()
    seconds, rss = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert len(lengths) == PROMPTS * REPLIES
    gigabytes = rss * (1 if sys.platform == "darwin" else 1024) / 1e9
    return {"tokens": sum(lengths), "seconds": seconds, "speed": sum(lengths) / seconds, "rss": gigabytes}


def read_prompts(file: Path) -> Prompts:
    from transformers import AutoTokenizer

    rows = map(json.loads, file.read_text("utf-8").splitlines()[:PROMPTS])
    chats = [[{"role": "user", "content": row["question"]}] for row in rows]
    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


def compare(prompts: Prompts, names: list[str], repeats: int) -> None:
    """A ratio is to the fastest peer of the same repeat."""
    from transformers import AutoConfig

    def measured(who: str, seed: int) -> dict[str, float]:
        order = json.dumps([who, prompts, seed])
        output = subprocess.run(
            [sys.executable, __file__, "--contend", order], capture_output=True, text=True
        )
        if output.returncode:
            sys.exit(f"{who} failed:\n{output.stderr[-2000:]}")
        return json.loads(output.stdout.splitlines()[-1])

    config, rates, runs = AutoConfig.from_pretrained(CHAT_MODEL), [], []
    distinct = len({tuple(ids[:end]) for ids in prompts for end in range(1, len(ids))})
    for seed in range(repeats):
        rates.append(matrix_rate("fp32"))
        runs.append({who: measured(who, seed) for who in names})
    for run in runs:
        peer = max((run[who]["speed"] for who in names if who not in OURS), default=float("nan"))
        for each in run.values():
            floor = flops(config, distinct + each["tokens"], each["tokens"], 1) / max(rates)
            each |= {"ratio": each["speed"] / peer, "share": floor / each["seconds"]}

    print(f"the median of {repeats}; matrix rate {max(rates) / 1e9:,.0f} GFLOP/s")
    print(f"{'':12}  tokens  tokens/s  ratio  of limit  peak RSS  each ratio")
    for who in names:
        mid = {key: statistics.median(run[who][key] for run in runs) for key in runs[0][who]}
        print(
            f"{who:12}{mid['tokens']:8.0f}{mid['speed']:10.0f}{mid['ratio']:6.2f}x{mid['share']:10.0%}"
            f"{mid['rss']:7.2f} GB ",
            ", ".join(f"{run[who]['ratio']:.2f}" for run in runs),
        )


if __name__ == "__main__" and sys.argv[1:2] == ["--contend"]:
    print(json.dumps(contend(*json.loads(sys.argv[2]))))
elif __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    given = parser.parse_args()
    compare(read_prompts(given.file), given.only, given.repeats)
