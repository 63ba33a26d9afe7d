"""What this package registers. An older plugin's entry of the same name is used in its place."""

from crosstune import Registry, hookimpl

ENTRIES = {
    "trainer": {"tag": "trainer:TagTrainer"},
    "predictor": {"tags": "predictor:TagPredictor"},
    "source": {"conll": "conll:Conll", "conllu": "conll:ConllU"},
}


@hookimpl
def register(registry: type[Registry]) -> None:
    for category, references in ENTRIES.items():
        for name, reference in references.items():
            registry.do_register(category, f"crosstune_tag.{reference}", name, yields=True)
