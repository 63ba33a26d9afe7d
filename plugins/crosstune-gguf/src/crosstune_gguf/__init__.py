"""`crosstune export --format gguf`"""

from crosstune import Registry, hookimpl


@hookimpl
def register(registry: type[Registry]) -> None:
    registry.do_register("exporter", "crosstune_gguf.exporter:GGUFExporter", "gguf", yields=True)
