"""What the jax backend registers. Every entry is a reference, so listing them imports no framework."""

from pathlib import Path

from crosstune import Registry, hookimpl

FAMILY_FILES = {
    "bert": ["bert", "roberta", "distilbert"],
    "gemma": ["gemma2", "gemma3_text"],
    "gemma4": ["gemma4_text"],
    "gpt2": ["gpt2"],
    "gpt_oss": ["gpt_oss"],
    "lfm2": ["lfm2"],
    "llama": ["llama", "smollm3"],
    "mistral": ["mistral", "ministral3"],
    "phi3": ["phi3"],
    "qwen": ["qwen2", "qwen3", "qwen3_moe"],
    "qwen3_5": ["qwen3_5_text", "qwen3_5_moe_text"],
    "wrappers": ["gemma3", "gemma4", "idefics3", "mistral3", "qwen3_5"],
}
FAMILIES = {family: f"{file}:{family}" for file, families in FAMILY_FILES.items() for family in families}
FAMILIES |= {"qwen3_5_moe": "wrappers:qwen3_5", "smolvlm": "wrappers:idefics3"}
"""Each `model_type`, and its function in `models.families`."""
FIRST_FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "smollm3", "gpt2"]
FIRST_FAMILIES += ["bert", "roberta", "distilbert"]
"""Any other yields to a plugin's family of the same name, which may be older than ours."""

FEATURES = ["tokens", "classes", "tags", "score_logits", "balance", "temperature", "images"]
FEATURES += ["lora", "dora", "lora_patterns", "4bit", "freeze", "rules", "lr_scales", "fp16"]
FEATURES += ["prefix_trees", "context_parallel", "generation", "batched_sampling"]

KERNELS = ["blockwise", "splash", "triton", "cudnn"]

ENTRIES = {
    "collator": {"default": "collator:Buckets"},
    "attention": {name: f"attention.{name}:{name.title()}" for name in KERNELS},
    "optimizer": {"adamw": "optimizer:adamw"},
    "model": {family: f"models.families.{function}" for family, function in FAMILIES.items()},
}

PCI_DEVICES = Path("/sys/bus/pci/devices")
GOOGLE = "0x1ae0"
TPU_CHIPS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}
"""PCI ids. Google's network and disk controllers, which every cloud machine has, are not among them."""


def tpu_is_attached() -> bool:
    """Found on the PCI bus, so without jax and without asking a metadata service."""
    try:
        return any(
            vendor.read_text().strip() == GOOGLE
            and vendor.with_name("device").read_text().strip() in TPU_CHIPS
            for vendor in PCI_DEVICES.glob("*/vendor")
        )
    except OSError:
        return False


def priority() -> int:
    return 20 if tpu_is_attached() else 5


@hookimpl
def register(registry: type[Registry]) -> None:
    metadata = {"requires": ["jax", "flax", "optax"], "install": 'pip install ".[jax]"', "priority": priority}
    metadata["features"] = FEATURES
    registry.do_register("backend", "crosstune_jax.backend:JaxBackend", "jax", metadata)
    for category, references in ENTRIES.items():
        for name, reference in references.items():
            yields = name not in FIRST_FAMILIES if category == "model" else name == "cudnn"
            registry.do_register(category, f"crosstune_jax.{reference}", name, backend="jax", yields=yields)
