"""Loads a model that is to be sharded, so that a machine's processes map one copy of it and hold none.

transformers leaves a tensor mapped from its file unless it has to change it. If some must be cast,
dequantised, quantised, fused or drawn, the processes each make a part, into temporary files that all map.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import AutoHfQuantizer

from crosstune.backend import SHARED_FAMILIES, Cluster, ModelSpec, write_weights
from crosstune_torch.checks import logger
from crosstune_torch.cluster import local_device
from crosstune_torch.loading import (
    Loaded,
    Prepared,
    empty_model,
    four_bit_config,
    load_base,
    load_mapped,
    stays_four_bit,
    stored_as,
)
from crosstune_torch.names import Naming
from crosstune_torch.tensors import from_numpy, to_numpy

Make = Callable[[], Tensor]

HOST = torch.device("cpu")
FILE_BYTES = 2**24
"""A file waits in memory until it has this much."""


def load_shared(
    spec: ModelSpec, dtype: torch.dtype, arithmetic: torch.dtype, cluster: Cluster, *, four_bit: bool
) -> Loaded:
    """As `load_base`, on the host, and in the stored dtypes where that alters nothing. It is collective."""
    if spec.native is not None or stays_four_bit(spec) or not _core_has_values(spec):
        return load_base(spec, dtype, four_bit=four_bit, device=HOST)
    fused = _fused(spec)

    def through_files(dtype: torch.dtype) -> Loaded:
        makers, transposed = _makers(spec, fused, dtype), _to_quantise(spec, dtype) if four_bit else {}
        make = partial(_made, makers, transposed or {}, dtype)
        if transposed is None or (tensors := _made_together(list(makers), make, cluster)) is None:
            return load_base(spec, dtype, four_bit=four_bit, device=HOST)
        prepared = Prepared(tensors, fused=bool(fused))
        return load_base(spec, dtype, four_bit=four_bit, device=HOST, prepared=prepared)

    if four_bit or spec.from_scratch or spec.dequantizes:
        return through_files(dtype)
    return load_mapped(spec, arithmetic, through_files if fused else None) or through_files(dtype)


def _core_has_values(spec: ModelSpec) -> bool:
    return spec.config.model_type in SHARED_FAMILIES if spec.from_scratch else bool(spec.stored)


def _fused(spec: ModelSpec) -> dict[str, list[str]]:
    """The parameters that are stored in parts, with those. Empty unless all names are the usual ones."""
    if spec.from_scratch:
        return {}
    model = empty_model(spec, "meta")
    parts = Naming(model).parts(dict(model.named_parameters()))
    old = (names for name, names in parts.items() if not spec.may_be_new(name, model.base_model_prefix))
    if not all(name in spec.stored for names in old for name in names):
        return {}
    uses = Counter(part for names in parts.values() for part in names)
    return {name: names for name, names in parts.items() if len(names) > 1 and uses[names[0]] == 1}


def _makers(spec: ModelSpec, fused: Mapping[str, list[str]], dtype: torch.dtype) -> dict[str, Make]:
    """For each tensor that transformers is to be given."""
    model = empty_model(spec, "meta")
    shapes = dict(model.named_parameters())

    def drawn(name: str) -> Tensor:
        return from_numpy(spec.fitted(name, tuple(shapes[name].shape), None, model.base_model_prefix))

    def joined(name: str) -> Tensor:
        return dict(Naming(model).loaded({name: shapes[name]}, spec.stored))[name].to(dtype)

    if spec.from_scratch:
        return {name: partial(drawn, name) for name in shapes}
    parts = {name for names in fused.values() for name in names}
    plain = {name: partial(stored_as, spec, name, dtype) for name in spec.stored if name not in parts}
    return plain | {name: partial(joined, name) for name in fused}


def _to_quantise(spec: ModelSpec, dtype: torch.dtype) -> dict[str, bool] | None:
    """The stored weights that transformers would quantise, and whether each is transposed.

    None if it would first rearrange one.
    """
    model, found = empty_model(spec, "meta"), {}
    plain, parts = dict(model.named_modules()), Naming(model).parts(dict(model.named_parameters()))
    AutoHfQuantizer.from_config(four_bit_config(dtype), pre_quantized=False).preprocess_model(
        model, device_map={"": HOST}
    )
    for name, layer in model.named_modules():
        if layer is not plain[name]:
            own, weight = f"{name}.weight", plain[name].weight
            stored = spec.stored_name(own, model.base_model_prefix) or parts.get(own, [own])[0]
            if spec.stored.shapes.get(stored) != weight.shape:
                return None
            found[stored] = isinstance(plain[name], Conv1D)
    return found


def _made(
    makers: Mapping[str, Make], transposed: Mapping[str, bool], dtype: torch.dtype, name: str
) -> dict[str, Tensor]:
    """One tensor, or those that a 4-bit checkpoint has for it."""
    tensor = makers[name]()
    if name not in transposed:
        return {name: tensor}
    from bitsandbytes.functional import quantize_4bit

    matrix = (tensor.T if transposed[name] else tensor).contiguous().to(local_device())
    codes, state = quantize_4bit(matrix, quant_type=four_bit_config(dtype).bnb_4bit_quant_type)
    return {name: codes} | {f"{name}.{key}": part for key, part in state.as_dict(packed=True).items()}


def _made_together(
    names: Sequence[str], make: Callable[[str], Mapping[str, Tensor]], cluster: Cluster
) -> dict[str, Tensor] | None:
    """Mapped from files that are already deleted. None if some process has no room to write its part.

    Those that can see each other's temporary folders share the work.
    """

    def stream(own: Sequence[str]) -> Iterator[tuple[str, Any]]:
        for name in own:
            yield from ((key, to_numpy(tensor)) for key, tensor in make(name).items())

    with tempfile.TemporaryDirectory(prefix="crosstune-", ignore_cleanup_errors=True) as own:
        folders = [Path(each) for each in cluster.gather(own) if Path(each).is_dir()]
        failure = None
        try:
            share = names[folders.index(Path(own)) :: len(folders)]
            write_weights(Path(own), stream(share), shard_bytes=FILE_BYTES)
        except OSError as error:
            failure = str(error)
        tensors: dict[str, Tensor] = {}
        if not (failure := next(filter(None, cluster.gather(failure)), None)):
            for file in (file for folder in folders for file in folder.glob("*.safetensors")):
                tensors |= load_file(file)
        is_whole = all(cluster.gather(all(name in tensors for name in names)))
    if not is_whole:
        logger.warning(
            "Each process loads its own copy of the model, since they can't share one in %s (%s). `TMPDIR` "
            "names another folder, which should be on the machine's own disk.",
            *(tempfile.gettempdir(), failure or "they see different files there"),
        )
    return tensors if is_whole else None
