"""What this package registers. Every command loads this module, so each entry is only a reference."""

from crosstune import Registry, hookimpl

ENTRIES = [
    ("trainer", "weighted_sft", None, "weighted:WeightedSFTTrainer"),
    ("trainer", "distill", None, "distill:DistillTrainer"),
    ("trainer", "neftune", "torch", "neftune_torch:TorchNEFTuneTrainer"),
    ("trainer", "neftune", "jax", "neftune_jax:JaxNEFTuneTrainer"),
    ("transform", "dedupe", None, "dedupe:Dedupe"),
    ("packer", "balanced", None, "balanced:balanced"),
    ("collator", "pad_to_multiple", None, "padding:PadToMultiple"),
    ("callback", "time_budget", None, "time_budget:TimeBudget"),
]


@hookimpl
def register(registry: type[Registry]) -> None:
    for category, name, backend, reference in ENTRIES:
        registry.do_register(category, f"crosstune_extras.{reference}", name, backend=backend)
    registry.do_register("trainer", "crosstune_extras.dft:DFTTrainer", "dft", yields=True)
