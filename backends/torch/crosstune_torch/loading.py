"""Builds the transformers model that a `ModelSpec` describes."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from crosstune import UserError
from crosstune.backend import SHARED_FAMILIES, ModelSpec
from crosstune_torch.cluster import local_device
from crosstune_torch.tensors import from_numpy, to_numpy

_HEADS = ("lm_head", "embed_out", "score", "classifier", "pre_classifier", "pooler")
_FOR_IMAGES = ("vision_model", "vision_tower", "visual", "connector", "multi_modal_projector", "embed_vision")
"""These and the heads are never quantised."""

Loaded = tuple[Any, list[str]]
"""A model, and the names of the tensors that its source lacked."""


class Prepared(NamedTuple):
    """A model's tensors, already in the form that it is to hold them in."""

    tensors: dict[str, torch.Tensor]
    fused: bool
    """Some are stored in parts, as transformers usually stores them."""


def load_base(
    spec: ModelSpec,
    dtype: torch.dtype,
    *,
    four_bit: bool = False,
    device: torch.device | None = None,
    prepared: Prepared | None = None,
) -> Loaded:
    """In `dtype`, with new tensors in fp32. It is on the host, or on `device` if it has 4-bit weights."""
    if isinstance(spec.native, nn.Module):
        model, missing = _adopt(spec), list[str]()
    else:
        model, missing = _build(spec, dtype, four_bit, device or local_device(), prepared)
    for module in model.modules():
        # On such a CPU, bitsandbytes' first forward pass in eval mode would repack each weight, for good,
        # for a kernel that has no gradient.
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False
    if getattr(model, "is_loaded_in_4bit", False) and local_device().type == "cpu":
        from crosstune_torch.four_bit import warn_of_misread_widths

        warn_of_misread_widths(model)
    return model, missing


def load_mapped(
    spec: ModelSpec, arithmetic: torch.dtype, load: Callable[[torch.dtype], Loaded] | None = None
) -> Loaded | None:
    """`load_base`, or `load`, in the stored dtypes. None if that would alter it, or could overflow in fp16.

    A tensor that needs no cast stays mapped from its file, so the processes of a machine share one copy.
    """
    stored, load = spec.stored, load or partial(load_base, spec)
    floats = {dtype for dtype in stored.dtypes if "F" in dtype}
    if floats == {"F32"}:
        return load(torch.float32)
    if floats - {"F32"} != {"BF16"}:
        return None
    model, missing = load(torch.bfloat16)
    tensors = model.state_dict(keep_vars=True)
    # A constant that the model computes for itself, such as Gemma's embedding scale, has been rounded.
    computed = (buffer.dtype for name, buffer in model.named_buffers() if name not in tensors)
    if arithmetic == torch.float32 and torch.bfloat16 in computed:
        return None
    by_stored_name = {spec.stored_name(name, model.base_model_prefix): each for name, each in tensors.items()}
    for name in (name for name in stored if stored.dtype_of(name) == "F32"):
        exact, rounded = from_numpy(stored[name]), by_stored_name.get(name)
        if rounded is None or not torch.equal(rounded, exact.to(rounded.dtype)):
            return None  # transformers has renamed or rearranged it.
        rounded.data = exact
    return model, missing


def _build(
    spec: ModelSpec, dtype: torch.dtype, four_bit: bool, device: torch.device, prepared: Prepared | None
) -> Loaded:
    with torch.random.fork_rng(devices=[]), _quiet():
        torch.manual_seed(spec.seed)
        if spec.from_scratch and not prepared:
            model = empty_model(spec, "cpu")
            shared = spec.config.model_type in SHARED_FAMILIES
            unfit = [name for name, _ in model.named_parameters()] if shared else []
        else:
            model, unfit = _read(spec, dtype, four_bit, device, prepared)
    parameters = dict(model.named_parameters())
    missing = []
    for name in (name for name in unfit if name in parameters):
        found = spec.stored_name(name, model.base_model_prefix)
        old = None if found is None else spec.stored[found]
        value = spec.fitted(name, tuple(parameters[name].shape), old, model.base_model_prefix)
        parameters[name].data = from_numpy(value).to(parameters[name].device, torch.float32)
        if spec.may_be_new(name, model.base_model_prefix):
            missing.append(name)
    return model, missing


def empty_model(spec: ModelSpec, device: str) -> Any:
    with torch.device(device), _explaining(spec):
        return _auto_class(spec).from_config(_plain_config(spec), dtype=torch.float32, **_settings(spec))


def stays_four_bit(spec: ModelSpec) -> bool:
    """A 4-bit checkpoint under an adapter is used as it is. Any other quantised one is dequantised."""
    four_bit = spec.lora is not None and spec.quantization.get("load_in_4bit")
    return bool(four_bit) and find_spec("bitsandbytes") is not None


def _plain_config(spec: ModelSpec) -> Any:
    config = copy.deepcopy(spec.config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


def _read(
    spec: ModelSpec, dtype: torch.dtype, four_bit: bool, device: torch.device, prepared: Prepared | None
) -> Loaded:
    source, config, settings = spec.source, _plain_config(spec), _settings(spec)
    if four_bit or stays_four_bit(spec):
        settings["device_map"] = {"": device}
    if prepared:
        source, settings["state_dict"] = None, prepared.tensors
        if four_bit:
            config.quantization_config = four_bit_config(dtype).to_dict()
    elif source and stays_four_bit(spec):
        config.quantization_config = spec.quantization
    else:
        settings |= {"quantization_config": four_bit_config(dtype)} if four_bit else {}
        if source is None or spec.dequantizes:  # The core reads these, and another framework's model.
            if not spec.stored:
                raise UserError(f"{source} is quantised and has no safetensors. Use the unquantised model.")
            source, settings["state_dict"] = None, {n: stored_as(spec, n, dtype) for n in spec.stored}
    with _explaining(spec):
        loader = _auto_class(spec) if source else type(empty_model(spec, "meta"))
        model, found = loader.from_pretrained(
            source,
            config=config,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **settings,
        )
    if prepared and prepared.fused:
        model._weight_conversions = None  # It would undo only the conversions that it has had to make.
    model.name_or_path = model.config.name_or_path = spec.source or spec.config.name_or_path
    return model, sorted({*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])})


def stored_as(spec: ModelSpec, name: str, dtype: torch.dtype) -> torch.Tensor:
    """Cast as it is read, so that the model is never whole in fp32. transformers keeps some vectors so."""
    tensor = from_numpy(spec.stored[name])
    return tensor.to(dtype if tensor.ndim > 1 else torch.float32) if tensor.is_floating_point() else tensor


def _adopt(spec: ModelSpec) -> Any:
    """Bring the user's own model in line with the run, in place."""
    model, wanted = spec.native, spec.config.get_text_config()
    lacks_vocabulary = spec.head.predicts_tokens and not model.get_output_embeddings()
    if lacks_vocabulary or not spec.head.fits([type(model).__name__]):
        raise UserError(
            f"This trainer can't train a {type(model).__name__}. Load it with {spec.head.auto_class}."
        )
    if spec.quantization and (spec.lora is None or spec.quantization["quant_method"] != "bitsandbytes"):
        raise UserError(
            "A loaded model that is quantised can be trained only with bitsandbytes weights and `lora_r`. "
            "Pass its name as `model`, and it is dequantised."
        )
    if not spec.head.predicts_tokens:
        if model.config.num_labels != spec.config.num_labels:
            raise UserError(
                f"The model has {model.config.num_labels} labels and the data {spec.config.num_labels}. "
                f"Load it with num_labels={spec.config.num_labels}, or pass its name."
            )
        model.config.update(
            {key: getattr(spec.config, key) for key in ("id2label", "label2id", "problem_type")}
        )
    if (rows := model.get_input_embeddings().num_embeddings) < wanted.vocab_size:
        model.resize_token_embeddings(wanted.vocab_size, mean_resizing=False)
        resized = {
            id(p)
            for m in (model.get_input_embeddings(), model.get_output_embeddings())
            if m
            for p in m.parameters()
        }
        for name, parameter in model.named_parameters():
            if id(parameter) in resized:
                value = spec.fitted(
                    name, tuple(parameter.shape), to_numpy(parameter[:rows]), model.base_model_prefix
                )
                parameter.data = from_numpy(value).to(parameter.device)
    own = model.config.get_text_config()
    if getattr(wanted, "pad_token_id", None) != getattr(own, "pad_token_id", None):
        model.get_input_embeddings().padding_idx = (
            empty_model(spec, "meta").get_input_embeddings().padding_idx
        )
    own.update({key: value for key, value in vars(wanted).items() if key.endswith("_token_id")})
    if not spec.dropout:
        for module in model.modules():
            for name, value in vars(module).items():
                if isinstance(value, float) and (
                    "dropout" in name or (name == "p" and isinstance(module, nn.Dropout))
                ):
                    setattr(module, name, 0.0)
    return model


def _auto_class(spec: ModelSpec) -> Any:
    return getattr(transformers, spec.head.loader(spec.config))


def _settings(spec: ModelSpec) -> dict[str, Any]:
    # transformers' SDPA has no soft cap.
    capped = getattr(spec.config.get_text_config(), "attn_logit_softcapping", None)
    return {"trust_remote_code": spec.trust_remote_code} | (
        {"attn_implementation": "eager"} if capped else {}
    )


def four_bit_config(dtype: torch.dtype) -> Any:
    if find_spec("bitsandbytes") is None:
        raise UserError('`load_in_4bit` needs bitsandbytes. Install it: pip install ".[4bit]"')
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[*_HEADS, *(f"model.{name}" for name in _FOR_IMAGES)],
    )


@contextmanager
def _explaining(spec: ModelSpec) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        way_out = " For new weights, set `from_scratch: true`." if isinstance(error, OSError) else ""
        raise UserError(f"transformers can't load {spec.source or 'the model'}: {cause}{way_out}") from error


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers would report as a problem each tensor that we are about to fill in or refuse."""
    log = transformers.logging
    level, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(level)
        if bars:
            log.enable_progress_bar()
