"""`load_in_4bit` on jax is the run that bitsandbytes gives."""

import numpy as np
import pytest
import torch
import transformers
from jax.sharding import AbstractMesh
from peft import PeftModel

import crosstune
from crosstune_jax.four_bit import pack
from crosstune_jax.models.blocks import Linear
from crosstune_jax.sharding import AXES, FSDP
from tests import reference, runs
from tests.models.test_quantized import save_bitsandbytes

ROWS = runs.token_rows(8)
RECIPE = {"max_steps": 2, "learning_rate": 1e-2}
QLORA = {"lora_r": 2, "load_in_4bit": True}


@pytest.mark.parametrize("inputs", [128, 48], ids=["whole blocks", "blocks that span rows"])
def test_values_are_those_of_bitsandbytes_and_each_device_has_a_share(inputs):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    layer = Linear("layer", inputs, 16, bias=False)
    pack(layer, AbstractMesh(tuple(4 if axis == FSDP else 1 for axis in AXES), AXES))
    packed, matrix = layer.weight.get_value(), np.random.default_rng(0).standard_normal((16, inputs), "f")
    # Its CPU kernel is right only for rows of whole blocks.
    expected = dequantize_4bit(*quantize_4bit(torch.tensor(matrix).view(-1, 64), quant_type="nf4"))
    runs.assert_close(packed.rounded(matrix), expected.view(16, inputs), 1e-6)
    shards = (np.empty(x.sharding.shard_shape(x.shape), x.dtype) for x in (packed.codes, packed.scales))
    assert sum(shard.nbytes for shard in shards) == matrix.size * 9 / 16 / 4


def test_a_run_equals_peft_on_bitsandbytes(tmp_path):
    base = reference.save_family(tmp_path / "base", "gpt2", hidden_size=64)  # Its matrices are transposed.
    crosstune.load(model=str(base), backend="jax", **QLORA).save(tmp_path / "start")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=config).dequantize()
    model = PeftModel.from_pretrained(model, tmp_path / "start", is_trainable=True).eval()
    got = runs.train(base, tmp_path / "out", "jax", dataset=ROWS, disable_dropout=True, **RECIPE, **QLORA)
    runs.assert_same_steps(got, reference.train(model, ROWS, **RECIPE))


def test_a_checkpoint_in_four_bits_is_not_rounded_again(tmp_path):
    save_bitsandbytes(tmp_path / "model", load_in_4bit=True)
    with pytest.raises(crosstune.UserError, match="would round it again"):
        crosstune.load(model=str(tmp_path / "model"), backend="jax", **QLORA)
