"""What the core registers. Every entry is a reference, so listing them imports nothing."""

from crosstune.hooks import hookimpl
from crosstune.registry import Registry

ENTRIES = {
    "trainer": {
        "sft": "crosstune.trainers.sft:SFTTrainer",
    },
}


@hookimpl
def register(registry: type[Registry]) -> None:
    for category, references in ENTRIES.items():
        for name, reference in references.items():
            registry.do_register(category, reference, name)
