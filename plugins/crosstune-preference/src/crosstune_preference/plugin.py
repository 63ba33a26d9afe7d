"""The names that were added after the first release. An older plugin's entry of the same name wins."""

from crosstune import Registry, hookimpl


@hookimpl
def register(registry: type[Registry]) -> None:
    registry.do_register("trainer", "crosstune_preference.kto:KTOTrainer", "kto", yields=True)
    registry.do_register("transform", "crosstune_preference.unpaired:unpair", "unpair", yields=True)
