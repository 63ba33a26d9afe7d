"""What the PyTorch backend registers. Importing this imports no framework."""

from crosstune import Registry, hookimpl

FEATURES = ["tokens", "classes", "tags", "score_logits", "balance", "temperature", "images"]
FEATURES += ["lora", "dora", "lora_patterns", "4bit", "freeze", "rules", "lr_scales", "fp16"]
FEATURES += ["prefix_trees", "context_parallel", "generation", "batched_sampling"]

ENTRIES = {
    ("collator", "default"): "crosstune_torch.collator:dynamic_shapes",
    ("attention", "segments"): "crosstune_torch.attention.segments:SegmentAttention",
    ("attention", "flex"): "crosstune_torch.attention.flex:FlexAttention",
    ("optimizer", "adamw"): "crosstune_torch.optimizer:adamw",
    ("merger", "transformers"): "crosstune_torch.lora:merged_weights",
}


@hookimpl
def register(registry: type[Registry]) -> None:
    needs = {"requires": ["torch"], "install": 'pip install ".[torch]"', "priority": 10}
    needs["features"] = FEATURES
    registry.do_register("backend", "crosstune_torch.backend:TorchBackend", "torch", needs)
    for (category, name), reference in ENTRIES.items():
        registry.do_register(category, reference, name, backend="torch")
