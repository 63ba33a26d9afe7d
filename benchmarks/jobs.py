"""The benchmark's jobs. Every contestant gets the same rows, in the same order, from these files."""

import atexit
import csv
import json
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Rows = list[dict[str, Any]]
Settings = dict[str, Any]
Result = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Job:
    peer: str = "trl"
    trainer: str = "sft"
    model: str = CHAT_MODEL
    batch_size: int = 8
    steps: int = 6
    warm_steps: int = 3
    """The first of the steps, which are not timed."""
    passes: int = 1
    """The timed steps are this many equal parts, each of which counts as a repeat."""
    learning_rate: float = 2e-5
    warmup_steps: int = 0
    max_length: int = 1024
    lora_r: int | None = None
    precision: str = "fp32"
    template: str | None = None
    shuffle: bool = False
    generations: int = 8
    completion_length: int = 128
    """This and `generations` are for grpo, whose speed is in completion tokens."""
    image_pixels: int | None = None
    """If set, the rows have images, which every contestant scales to this many pixels."""
    repeats_rows: bool = True
    """Whether the timed steps have the rows of the warm ones."""
    shape: Settings | None = None
    """If set, the config of a model with random weights, which takes only its tokenizer from `model`."""

    def __post_init__(self) -> None:
        if self.steps <= self.warm_steps:
            raise ValueError(f"{self.warm_steps} warm steps leave none of {self.steps} to time.")

    def with_weights(self, folder: Path) -> "Job":
        """This job on a model of its `shape`, which is written to `folder`."""
        import torch
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model)
        ids = {
            "vocab_size": len(tokenizer),
            "eos_token_id": tokenizer.eos_token_id,
            "tie_word_embeddings": True,
        }
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**ids, **self.shape or {})
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        print(f"{model.num_parameters():,} random weights")
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return replace(self, model=str(folder))

    def chat_template(self) -> str | None:
        if self.template is None:
            return None
        spec = find_spec("trl")
        assert spec and spec.origin
        return (Path(spec.origin).parent / "chat_templates" / self.template).read_text(encoding="utf-8")


@dataclass(frozen=True)
class Benchmark:
    job: Job
    rows: Callable[[Path], Rows]
    """From the folder of datasets, the training rows."""
    candidates: list[Settings]
    """The peer's settings, the fastest first. `micro_batch` is its batch on the device."""
    test_rows: Callable[[Path], Rows] | None = None


def _jsonl(path: Path) -> Rows:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def gsm8k(data: Path) -> Rows:
    return [
        {
            "messages": [
                {"role": "user", "content": row["question"]},
                {"role": "assistant", "content": row["answer"]},
            ]
        }
        for row in _jsonl(data / "gsm8k_train.jsonl")
    ]


def tool_calls(data: Path) -> Rows:
    rows = _jsonl(data / "toolcall_openai.jsonl")
    for message in (message for row in rows for message in row["messages"]):
        message.setdefault("content", "")
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return rows


def gsm8k_prompts(data: Path) -> Rows:
    return [{"prompt": row["messages"][:1]} for row in gsm8k(data)]


def gsm8k_prompts_after_tools(data: Path) -> Rows:
    """Each after the same system prompt, which is the first 1,000 tokens of a list of tools."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    tools = _jsonl(data / "toolcall_multiturn_openai.jsonl")[0]["tools"]
    ids = tokenizer.encode("You can call these tools:\n" + "\n".join(map(json.dumps, tools)))
    assert len(ids) >= 1000
    system = {"role": "system", "content": tokenizer.decode(ids[:1000])}
    return [{"prompt": [system, *row["prompt"]]} for row in gsm8k_prompts(data)]


def preferences(data: Path) -> Rows:
    """The pairs that come to 1,024 tokens at most."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    rows = [
        {
            "prompt": row["input"]["messages"],
            "chosen": row["preferred_output"],
            "rejected": row["non_preferred_output"],
        }
        for row in _jsonl(data / "preference_openai.jsonl")
    ]

    def tokens(row: dict[str, Any]) -> int:
        chats = [row["prompt"] + row[side] for side in ("chosen", "rejected")]
        return sum(map(len, tokenizer.apply_chat_template(chats, return_dict=False)))

    return [row for row in rows if tokens(row) <= 1024]


def banking(split: str) -> Callable[[Path], Rows]:
    def read(data: Path) -> Rows:
        with (data / f"banking77_{split}.csv").open(encoding="utf-8", newline="") as file:
            return [{"text": row["text"], "label": row["category"]} for row in csv.DictReader(file)]

    return read


def pictures(questions: int) -> Callable[[Path], Rows]:
    """Made-up photographs, each in a file of its own and with so many questions in a row."""

    def draw(_data: Path) -> Rows:
        import numpy as np
        from PIL import Image

        folder, random, rows = Path(tempfile.mkdtemp()), np.random.default_rng(0), []
        atexit.register(shutil.rmtree, folder)
        for number in range(64):
            blobs = Image.fromarray(random.integers(256, size=(12, 16, 3), dtype=np.uint8))
            blobs.resize((640, 480), Image.Resampling.BICUBIC).save(file := folder / f"{number}.jpg")
            for question, answer in (_QUESTIONS * 2)[number % 4 :][:questions]:
                asked = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
                reply = {"role": "assistant", "content": [{"type": "text", "text": answer}]}
                rows.append({"messages": [asked, reply], "images": [str(file)]})
        return rows

    return draw


_QUESTIONS = [
    ("What does this picture show?", "It shows soft blobs of many colours, in no clear pattern."),
    ("Which colour is there the most of?", "No colour stands out, since they are spread evenly."),
    ("Is there any text in the picture?", "No, there are neither letters nor numbers in it."),
    ("How would you describe its sharpness?", "It is blurred all over, and has no hard edge."),
]
_CAUSAL = [
    {"micro_batch": 1, "torch_compile": True},
    {"micro_batch": 1, "torch_compile": True, "packing": True, "max_length": 512},
    {"micro_batch": 1},
    {"micro_batch": 2},
    {"micro_batch": 8},
    {"micro_batch": 4, "padding_free": True, "max_length": None},
    {"micro_batch": 1, "packing": True, "max_length": 512},
    {"micro_batch": 1, "gradient_checkpointing": True},
]
EASYDEL = [
    {"attention": "vanilla", "rows": 4, "max_length": 512, "packing": True},
    {"attention": "sdpa", "rows": 4, "max_length": 512, "packing": True},
    {"attention": "vanilla", "rows": 8, "max_length": 384},
]
"""EasyDeL's settings for GSM8K, the default first. A step is `rows` padded or packed to `max_length`."""
_PAIRS = [
    {"micro_batch": 1, "torch_compile": True},
    {"micro_batch": 1},
    {"micro_batch": 2},
    {"micro_batch": 1, "precompute_ref_log_probs": True},
]
_BANKING = Job(
    peer="transformers",
    trainer="classify",
    model="sentence-transformers/all-MiniLM-L6-v2",
    batch_size=32,
    steps=626,
    warm_steps=1,
    learning_rate=3e-4,
    warmup_steps=50,
    max_length=512,
    shuffle=True,
)
_HYBRID_SHAPE = {"model_type": "qwen3_5_text", "hidden_size": 640, "intermediate_size": 2048}
_HYBRID_SHAPE |= {
    "num_hidden_layers": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
}
_HYBRID_SHAPE |= {"linear_num_key_heads": 10, "linear_num_value_heads": 10}
_HYBRID = [*({"micro_batch": size} for size in (1, 2, 4)), {"micro_batch": 1, "torch_compile": True}]
"""Packing isn't among them, since it would let samples leak into each other through the recurrent layers."""
_EXPERTS_SHAPE = {"model_type": "qwen3_moe", "hidden_size": 512, "moe_intermediate_size": 192}
_EXPERTS_SHAPE |= {
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 128,
}
_EXPERTS_SHAPE |= {"num_experts": 32, "num_experts_per_tok": 4, "norm_topk_prob": True}
_EXPERTS = [
    each | {"router_aux_loss_coef": 0.0}
    for each in (
        {"micro_batch": 1, "packing": True, "max_length": 512},
        {"micro_batch": 1, "torch_compile": True},
        *({"micro_batch": size} for size in (1, 2, 4)),
        {"micro_batch": 8, "padding_free": True, "max_length": None},
        {"micro_batch": 4, "experts_implementation": "eager"},
    )
]
_TOOLS = Job(steps=4, warm_steps=2, template="qwen2_5.jinja")
_GRPO = Job(trainer="grpo", batch_size=16, steps=3, warm_steps=1, learning_rate=1e-6, max_length=2048)
_STATIC = {"micro_batch": 1, "cache_implementation": "static"}
_ROLLOUTS = [_STATIC | {"torch_compile": True}, _STATIC, *({"micro_batch": size} for size in (1, 2, 4))]
_IMAGES = Job(
    model="HuggingFaceTB/SmolVLM-256M-Instruct",
    batch_size=4,
    steps=4,
    warm_steps=2,
    lora_r=16,
    learning_rate=2e-4,
    image_pixels=512 * 512,
    repeats_rows=False,
)
_SEEING = [{"micro_batch": 4, "torch_compile": True}, {"micro_batch": 4}, {"micro_batch": 1}]

BENCHMARKS = {
    "images": Benchmark(_IMAGES, pictures(1), _SEEING),
    "images-shared": Benchmark(_IMAGES, pictures(4), _SEEING),
    "images-again": Benchmark(replace(_IMAGES, repeats_rows=True), pictures(1), _SEEING),
    "grpo": Benchmark(_GRPO, gsm8k_prompts, _ROLLOUTS),
    "grpo-tools": Benchmark(replace(_GRPO, steps=2), gsm8k_prompts_after_tools, _ROLLOUTS),
    "gsm8k": Benchmark(Job(), gsm8k, _CAUSAL),
    "lora": Benchmark(Job(lora_r=16, learning_rate=2e-4), gsm8k, _CAUSAL),
    "tools": Benchmark(_TOOLS, tool_calls, _CAUSAL),
    "hybrid-gsm8k": Benchmark(Job(shape=_HYBRID_SHAPE), gsm8k, _HYBRID),
    "hybrid-tools": Benchmark(replace(_TOOLS, shape=_HYBRID_SHAPE), tool_calls, _HYBRID),
    "experts-gsm8k": Benchmark(Job(shape=_EXPERTS_SHAPE), gsm8k, _EXPERTS),
    "experts-tools": Benchmark(replace(_TOOLS, shape=_EXPERTS_SHAPE), tool_calls, _EXPERTS[1:]),
    "dpo": Benchmark(
        Job(trainer="dpo", batch_size=4, steps=2, warm_steps=1, learning_rate=1e-6), preferences, _PAIRS
    ),
    "banking77": Benchmark(
        _BANKING, banking("train"), [{"micro_batch": size} for size in (32, 16, 8)], banking("test")
    ),
}
