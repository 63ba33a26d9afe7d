"""Tells apart, in an image-and-text model, what text reaches, the tower and the projector."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from crosstune.backend import ModelSpec
from crosstune_torch.checks import on_text_alone

_PROJECTOR = re.compile(r"(.*\.)?(\w*(projector|connector|merger|aligner)|\w*merger_list\.\d+|embed_vision)")


def base_of(model: Any) -> Any:
    """The model without its head."""
    if model.base_model is not model:
        return model.base_model
    # Some image-and-text models hold a whole language model, with its head.
    inner = [getattr(model, name) for name in ("language_model", "text_model") if hasattr(model, name)]
    return base_of(inner[0]) if inner else getattr(model, "model", model)


def text_parts(model: Any, spec: ModelSpec) -> list[str] | None:
    """The names of its decoder, its head, and whatever else its own forward pass uses. None for all of it."""
    if not has_towers(model):
        return None
    names = {module: name for name, module in model.named_modules()}
    decoder = [model.get_decoder()] if _wraps_a_decoder(model) else _without_encoders(model, _encoders(model))
    ends = [*decoder, model.get_input_embeddings(), model.get_output_embeddings()]
    parts = {names[module] for module in ends if module is not None}
    if not spec.head.predicts_tokens:
        parts |= {name for name, child in model.named_children() if child is not model.base_model}
    if model.device.type != "meta":
        used = set(map(id, parameters_used(model)))
        parts |= {name.rpartition(".")[0] or name for name, p in model.named_parameters() if id(p) in used}
    return sorted(name for name in parts if not any(name.startswith(f"{other}.") for other in parts))


def image_parts(model: Any, parts: list[str]) -> tuple[list[str], list[str]]:
    """The names of the image tower's modules and of the projector's, given those that text reaches."""
    names = {module: name for name, module in model.named_modules()}
    apart = {m for m, name in names.items() if name in parts or "audio" in name or "speech" in name}
    projector = {module for module, name in names.items() if _PROJECTOR.fullmatch(name)}
    kind = type(model.config.vision_config)
    towers = {module for module in names if isinstance(getattr(module, "config", None), kind)} - projector
    tower = {part for each in towers for part in _without_encoders(each, projector)}
    others = set(_without_encoders(model, apart | tower))

    def outermost(modules: set[Any]) -> list[str]:
        found = {names[module] for module in modules if any(True for _ in module.parameters())}
        return sorted(name for name in found if not any(name.startswith(f"{other}.") for other in found))

    lists = {module for module in others if isinstance(module, nn.ModuleList)}  # PEFT can't save one whole.
    return outermost(tower), outermost((others - lists) | {child for each in lists for child in each})


def has_towers(model: Any) -> bool:
    return _wraps_a_decoder(model) or bool(_encoders(model))


def _encoders(model: Any) -> set[Any]:
    configs = [getattr(model.config, name, None) for name in ("vision_config", "audio_config")]
    kinds = tuple(type(each) for each in configs if isinstance(each, PreTrainedConfig))
    return {module for module in model.modules() if isinstance(getattr(module, "config", None), kinds)}


def _without_encoders(module: Any, encoders: set[Any]) -> list[Any]:
    """The largest modules that hold none, for a language model that has its towers inside it."""
    if encoders.isdisjoint(module.modules()):
        return [module]
    children = () if module in encoders else module.children()
    return [part for child in children for part in _without_encoders(child, encoders)]


def _wraps_a_decoder(model: Any) -> bool:
    is_composite = model.config.get_text_config() is not model.config
    return is_composite and model.get_decoder() not in (model, model.base_model)


def towers_of(model: Any, parts: list[str] | None) -> list[Tensor]:
    """The parameters outside `parts`. A tied one is inside if any of its names is."""
    if parts is None:
        return []
    named = list(model.named_parameters(remove_duplicate=False))
    reached = {id(p) for name, p in named if any(f"{name}.".startswith(f"{part}.") for part in parts)}
    return [parameter for parameter in model.parameters() if id(parameter) not in reached]


def parameters_used(model: Any) -> list[Tensor]:
    """Those that need a gradient, and would get one from a short text. Nothing is differentiated."""
    ids = torch.arange(4, device=model.device)[None] + model.config.get_text_config().vocab_size // 4
    was_training = model.training
    with torch.enable_grad(), on_text_alone(model):
        waiting, seen = [model.eval()(input_ids=ids).logits.grad_fn], set()
    model.train(was_training)
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]
