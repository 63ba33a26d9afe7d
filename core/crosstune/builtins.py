"""What the core registers. Every entry is a reference, so listing them imports nothing."""

from crosstune.registry import Registry
from crosstune.registry.hooks import hookimpl

ENTRIES = {
    "collator": {
        "completion_only": "crosstune.data.collators:DataCollatorForCompletionOnlyLM",
        "flattening": "crosstune.data.collators:DataCollatorWithFlattening",
        "language_modeling": "crosstune.data.collators:DataCollatorForLanguageModeling",
    },
    "trainer": {
        "sft": "crosstune.trainers.sft:SFTTrainer",
        "lm": "crosstune.trainers.lm:LMTrainer",
        "classify": "crosstune.trainers.classify:ClassifyTrainer",
    },
    "scheduler": {
        **dict.fromkeys(["constant", "constant_with_warmup"], "crosstune.backend.optimization:constant"),
        "linear": "crosstune.backend.optimization:linear",
        "cosine": "crosstune.backend.optimization:cosine",
        "cosine_with_min_lr": "crosstune.backend.optimization:CosineWithMinLr",
        "linear_with_min_lr": "crosstune.backend.optimization:LinearWithMinLr",
    },
    "source": {
        **dict.fromkeys(["json", "jsonl", "ndjson"], "crosstune.data.sources.readers.json:read_json"),
        **dict.fromkeys(["csv", "tsv"], "crosstune.data.sources.readers.table:read_table"),
        **dict.fromkeys(["txt", "text", "md"], "crosstune.data.sources.readers.text:read_plain_text"),
        **dict.fromkeys(["arrow", "feather"], "crosstune.data.sources.readers.arrow:read_arrow"),
        "parquet": "crosstune.data.sources.readers.arrow:read_parquet",
    },
    "transform": {"filter": "crosstune.data.sources.filter:Filter"},
    "packer": {
        "bfd": "crosstune.data.feeds.packers:bfd",
        "bfd_split": "crosstune.data.feeds.packers:BfdSplit",
        "first_fit": "crosstune.data.feeds.packers:first_fit",
        "greedy": "crosstune.data.feeds.packers:greedy",
        "wrapped": "crosstune.data.feeds.packers:Wrapped",
    },
}

REWARDS = {
    "exact_match": "text:ExactMatch",
    "regex": "text:Regex",
    "valid_json": "text:valid_json",
    "final_number": "maths:FinalNumber",
    "math": "maths:Math",
    "tool_call_match": "tool_calls:ToolCallMatch",
}
"""A plugin's reward of the same name is used in place of any of these."""

RULES = {"muon": "Muon", "adafactor": "Adafactor", "adamw_8bit": "AdamW8bit"}
"""Optimisers for any backend that has the feature `rules`. They too yield to a plugin's."""

COMMANDS = {
    "Before a run": {
        "doctor": "Check this machine: versions, backends, devices and plugins.",
        "inspect": "Show what would be trained on. Loads no weights.",
        "plan": "Size a run: parameters, memory, tokens and steps. Loads no weights.",
        "verify": "Run a few steps on every backend and layout, and compare them.",
    },
    "Training": {
        "train": "Train, and write output_dir.",
        "evaluate": "Print the evaluation loss and metrics, as JSON.",
        "report": "Write one HTML file that shows and compares runs.",
    },
    "Using a model": {
        "generate": "Reply to a prompt, or to each row of a file.",
        "chat": "Talk to a model in the terminal.",
        "predict": "Print a classifier's label for each row of a file.",
        "export": "Turn a checkpoint or an adapter into a plain Hugging Face folder, or GGUF.",
    },
    "Extending": {
        "new-plugin": "Write a package that registers a trainer of your own.",
        "plugins": "List the registry, and the plugins that failed to load.",
    },
}
"""By topic, as `--help` lists them. A plugin's command of the same name is used in place of any of these."""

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
        registry.do_register("logger", f"crosstune.monitor.loggers.{name}:{attribute}", name, needs)
    for topic, commands in COMMANDS.items():
        for name, about in commands.items():
            reference = f"crosstune.cli.{name.replace('-', '_')}:command"
            registry.do_register("command", reference, name, {"help": about, "topic": topic}, yields=True)
    for name, reference in REWARDS.items():
        registry.do_register("reward", f"crosstune.rewards.{reference}", name, yields=True)
    for name, rule in RULES.items():
        registry.do_register("optimizer", f"crosstune.backend.rules:{rule}", name, yields=True)
    for category, references in ENTRIES.items():
        for name, reference in references.items():
            # These collators take transformers' list of features, and so set targets and not shapes.
            metadata = {"takes_features": True} if "data.collators:" in reference else None
            registry.do_register(category, reference, name, metadata)
