"""The ways in which rows reach cuDNN. XLA's attention, behind the same function of jax, stands in for it."""

import attrs
import jax
import jax.numpy as jnp
import pytest

from crosstune import Registry, UserError
from crosstune_jax.attention import choice
from crosstune_jax.attention.cudnn import Cudnn
from crosstune_jax.attention.kernel import NO_WINDOW, Scope
from crosstune_jax.models.architecture import describe
from tests.jax_backend.cases import assert_close, batch_of, random_ids, sample, tiny_config
from tests.jax_backend.test_attention import LLAMA, dense, inputs, visible

TRUNK, LEFT, RIGHT = random_ids(20, 250, 50)
ALONE, SHORT, LONG = random_ids(300), random_ids(50, 51, 1, 40, 45, 50, 30), random_ids(52, 250)
TREE = [[*TRUNK, 3, *LEFT], [*TRUNK, 4, *RIGHT]]
ONE_SEQUENCE, BAND, REST = range(3)
CAUSAL = [
    (ALONE, NO_WINDOW, ONE_SEQUENCE),
    (ALONE, 51, BAND),
    (ALONE, 52, REST),
    (SHORT, NO_WINDOW, BAND),
    (LONG, NO_WINDOW, REST),
    (TREE, 30, REST),
]
ENCODER = [(SHORT, NO_WINDOW, 0), (LONG, NO_WINDOW, 1)]


@pytest.mark.parametrize(
    ("causal", "largest_mask", "rows"),
    [(True, 384**2, CAUSAL), (True, 384 * 100, CAUSAL), (False, 384**2, ENCODER)],
)
def test_a_row_takes_the_cheapest_way_and_equals_dense_attention(causal, largest_mask, rows):
    kernel = Cudnn(
        attrs.evolve(LLAMA, causal=causal), bands=(50,), largest_mask=largest_mask, implementation="xla"
    )
    *qkv, d_out = inputs(384)

    @jax.jit
    def both(scope, mask):
        plan = kernel.plan(scope)
        pulls = (
            jax.vjp(lambda *x: kernel(*x, plan, None), *qkv),
            jax.vjp(lambda *x: dense(*x, mask, None), *qkv),
        )
        return plan.way, *((out, *pull(d_out)) for out, pull in pulls)

    for ids, window, way in rows:
        batch = batch_of([sample(each) for each in ids], share=ids is TREE, causal=causal).padded(384)
        taken, found, expected = both(
            Scope(batch.ends, batch.position_ids, window), visible(batch, window, causal)
        )
        assert taken == way
        for own, right in zip(found, expected, strict=True):
            assert_close(own, right, 1e-5)


@pytest.mark.parametrize("way", ["_one_sequence", "_banded", "_masked"])
def test_the_check_on_the_device_finds_a_fault_in_any_way(way, monkeypatch):
    right = getattr(Cudnn, way)
    monkeypatch.setattr(Cudnn, way, lambda *arguments: 2 * right(*arguments))
    monkeypatch.setattr(Registry, "create", lambda *_, **__: Cudnn(LLAMA, implementation="xla"))
    with pytest.raises(UserError, match="differ from blockwise"):
        choice.choose_kernel("cudnn", LLAMA, "gpu", jnp.float32, checked=[(2, 8)])


def test_it_is_a_gpu_s_default_where_it_has_what_the_model_needs():
    def chosen(family):
        return type(
            choice.choose_kernel("auto", describe(tiny_config(family)), "gpu", jnp.bfloat16, checked=())
        ).__name__

    assert [chosen(family) for family in ("llama", "gemma2", "gpt_oss")] == [
        "Cudnn",
        "Blockwise",
        "Blockwise",
    ]
