"""The independent reference: transformers' own forward pass, one sample at a time, and torch's AdamW."""

import torch
import transformers
from torch.nn.functional import cross_entropy

from crosstune.testing import tiny_tokenizer

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SMALL | {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 4096}
WINDOWED = DECODER | {"sliding_window": 8, "head_dim": 8}
BOTH_KINDS = {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": DECODER | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}},
    "mistral": WINDOWED,
    "qwen2": WINDOWED | BOTH_KINDS | {"use_sliding_window": True},
    "qwen3": DECODER | {"head_dim": 16},
    "gemma2": WINDOWED | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "gemma3_text": WINDOWED | BOTH_KINDS,
    "phi3": DECODER | {"sliding_window": 8},
    "smollm3": DECODER | {"no_rope_layers": [1, 0]},
    "gpt2": SMALL,
    "bert": SMALL | {"intermediate_size": 48},
    "roberta": SMALL | {"intermediate_size": 48},
    "distilbert": SMALL | {"hidden_dim": 48},
    "gpt_neox": SMALL | {"intermediate_size": 48},
    "bloom": SMALL,
    "cohere": DECODER | {"logit_scale": 0.5},
    "granite": DECODER | {"logits_scaling": 2.0, "embedding_multiplier": 3.0, "attention_multiplier": 0.5},
    "mixtral": WINDOWED | EXPERTS,
    "phimoe": DECODER | EXPERTS | {"sliding_window": 8},
    "gpt_oss": WINDOWED | EXPERTS,
    "lfm2": DECODER | {"layer_types": ["conv", "full_attention"]},
    "llama4_text": DECODER
    | EXPERTS
    | {"attention_chunk_size": 16, "head_dim": 8, "intermediate_size_mlp": 48},
}
ON_BOTH = list(FAMILIES)[:12]
ENCODERS = ["bert", "roberta", "distilbert"]


def save_family(folder, family, auto=None, **changes):
    """A tiny model whose every weight, norms and biases too, is far from its initial value."""
    tokenizer = tiny_tokenizer()
    ids = {"vocab_size": len(tokenizer), "pad_token_id": 2, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **{**ids, **FAMILIES.get(family, {}), **changes})
    torch.manual_seed(0)
    model = (auto or transformers.AutoModelForCausalLM).from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def load(folder, auto=None):
    auto = auto or transformers.AutoModelForCausalLM
    model, found = auto.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(found.values()), found
    return model.eval()


def logits(model, ids):
    with torch.no_grad():
        return model(input_ids=torch.tensor([ids])).logits[0].numpy()


def row_loss(model, row):
    """The summed loss of one row, and how many units that is."""
    output = model(input_ids=torch.tensor([row["input_ids"]])).logits
    if "label" in row:
        return cross_entropy(output, torch.tensor([row["label"]])), 1
    labels = torch.tensor(row.get("labels", row["input_ids"])[1:])
    return cross_entropy(output[0, :-1], labels, reduction="sum"), int((labels != -100).sum())


def mean_loss(model, rows):
    losses, counts = zip(*(row_loss(model, row) for row in rows), strict=True)
    return sum(losses) / sum(counts)


def train(
    model,
    rows,
    *,
    max_steps,
    learning_rate,
    batch_size=8,
    weight_decay=0.0,
    warmup_steps=0,
    lr_scheduler_type="linear",
):
    """Trains `model` in place on the rows in order, with dropout off."""
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    plain = {name for name in trained if "bias" in name or "norm" in name.lower() or ".ln_" in name}
    groups = [
        {"params": [p for name, p in trained.items() if name not in plain], "weight_decay": weight_decay},
        {"params": [p for name, p in trained.items() if name in plain], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=learning_rate)
    scheduler = transformers.get_scheduler(lr_scheduler_type, optimizer, warmup_steps, max_steps)
    batches = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
    steps = []
    for step in range(max_steps):
        loss = mean_loss(model, batches[step % len(batches)])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        steps.append(
            {"loss": loss.item(), "grad_norm": norm.item(), "learning_rate": scheduler.get_last_lr()[0]}
        )
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return steps
