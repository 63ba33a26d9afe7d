"""What this package registers. An older plugin's entry of the same name is used in its place."""

from crosstune import Registry, hookimpl

ENTRIES = {
    "trainer": {"grpo": "trainer:GRPOTrainer", "rloo": "trainer:RLOOTrainer"},
    "sampler": {"builtin": "episodes:builtin_sampler", "vllm": "vllm:VLLMSampler"},
}


@hookimpl
def register(registry: type[Registry]) -> None:
    for category, references in ENTRIES.items():
        for name, reference in references.items():
            registry.do_register(category, f"crosstune_rl.{reference}", name, yields=True)
