"""A model that is to be sharded waits in its files, and is exactly what they hold."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from crosstune.backend import ModelSpec, write_weights
from tests import runs
from tools.sweep.tiny import save_tiny


def stored_as(folder, family, dtype_of):
    import transformers

    tensors = runs.weights(save_tiny(folder, family))
    tensors = {name: (each + 1e-4).astype(dtype_of(name)) for name, each in tensors.items()}
    write_weights(folder, tensors.items())
    return ModelSpec(config=transformers.AutoConfig.from_pretrained(folder), source=str(folder)), tensors


def norms_in_fp32(name):
    return np.float32 if "norm" in name else ml_dtypes.bfloat16


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's list of mapped files")
@pytest.mark.parametrize("dtype_of", [lambda _: np.float32, lambda _: ml_dtypes.bfloat16, norms_in_fp32])
def test_every_matrix_is_mapped_and_nothing_is_rounded(dtype_of, tmp_path):
    import torch

    from crosstune_torch.loading import load_mapped
    from crosstune_torch.tensors import to_numpy

    spec, tensors = stored_as(tmp_path, "llama", dtype_of)
    model, _ = load_mapped(spec, torch.float32)
    spans = re.findall(rf"(\w+)-(\w+) .*{re.escape(str(tmp_path))}", Path("/proc/self/maps").read_text())
    for name, parameter in model.named_parameters():
        np.testing.assert_array_equal(to_numpy(parameter), tensors[name], strict=True)
        assert parameter.ndim == 1 or any(int(a, 16) <= parameter.data_ptr() < int(b, 16) for a, b in spans)


@pytest.mark.parametrize(
    ("family", "dtype_of"),
    [
        ("gemma2", lambda _: ml_dtypes.bfloat16),
        ("mixtral", lambda name: np.float32 if ".experts." in name else ml_dtypes.bfloat16),
    ],
    ids=["a computed constant", "a rearranged tensor"],
)
def test_what_would_be_rounded_is_left_to_the_plain_load(family, dtype_of, tmp_path):
    import torch

    from crosstune_torch.loading import load_mapped

    assert load_mapped(stored_as(tmp_path, family, dtype_of)[0], torch.float32) is None
