"""What the core registers. Every entry is a reference, so listing them imports nothing."""

from crosstune.hooks import hookimpl
from crosstune.registry import Registry

ENTRIES = {
    "collator": {
        "completion_only": "crosstune.data_collators:DataCollatorForCompletionOnlyLM",
        "flattening": "crosstune.data_collators:DataCollatorWithFlattening",
        "language_modeling": "crosstune.data_collators:DataCollatorForLanguageModeling",
    },
    "trainer": {
        "sft": "crosstune.trainers.sft:SFTTrainer",
        "lm": "crosstune.trainers.lm:LMTrainer",
        "classify": "crosstune.trainers.classify:ClassifyTrainer",
    },
    "scheduler": {
        **dict.fromkeys(["constant", "constant_with_warmup"], "crosstune.optimization:constant"),
        "linear": "crosstune.optimization:linear",
        "cosine": "crosstune.optimization:cosine",
        "cosine_with_min_lr": "crosstune.optimization:CosineWithMinLr",
        "linear_with_min_lr": "crosstune.optimization:LinearWithMinLr",
    },
    "source": {
        **dict.fromkeys(["json", "jsonl", "ndjson"], "crosstune.sources.readers.json:read_json"),
        **dict.fromkeys(["csv", "tsv"], "crosstune.sources.readers.table:read_table"),
        **dict.fromkeys(["txt", "text", "md"], "crosstune.sources.readers.text:read_text"),
        **dict.fromkeys(["arrow", "feather"], "crosstune.sources.readers.arrow:read_arrow"),
        "parquet": "crosstune.sources.readers.arrow:read_parquet",
    },
    "transform": {"filter": "crosstune.sources.filter:Filter"},
    "packer": {
        "bfd": "crosstune.feeds.packers:bfd",
        "bfd_split": "crosstune.feeds.packers:BfdSplit",
        "first_fit": "crosstune.feeds.packers:first_fit",
        "greedy": "crosstune.feeds.packers:greedy",
        "wrapped": "crosstune.feeds.packers:Wrapped",
    },
}

LOGGERS = {
    "tensorboard": ("TensorBoard", "tensorboardX"),
    "wandb": ("WeightsAndBiases", "wandb"),
    "mlflow": ("MLflow", "mlflow"),
}
"""Each has an extra of its own name, which brings the module that it needs."""


@hookimpl
def register(registry: type[Registry]) -> None:
    for name, (attribute, module) in LOGGERS.items():
        needs = {"requires": [module], "install": f'pip install ".[{name}]"'}
        registry.do_register("logger", f"crosstune.loggers.{name}:{attribute}", name, needs)
    for category, references in ENTRIES.items():
        for name, reference in references.items():
            # These collators take transformers' list of features, and so set targets and not shapes.
            metadata = {"takes_features": True} if "data_collators:" in reference else None
            registry.do_register(category, reference, name, metadata)
