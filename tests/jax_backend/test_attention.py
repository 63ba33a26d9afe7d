import logging

import attrs
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from crosstune import Registry, UserError
from crosstune_jax.attention import choice, splash
from crosstune_jax.attention.blockwise import Blockwise
from crosstune_jax.attention.kernel import NO_WINDOW, Scope
from crosstune_jax.attention.splash import Splash
from crosstune_jax.attention.triton import Triton
from crosstune_jax.models.architecture import Dropouts, describe
from tests.jax_backend.cases import assert_close, batch_of, random_ids, sample, tiny_config

LLAMA = describe(tiny_config())
KERNELS = {
    "blockwise": Blockwise,
    "splash": lambda architecture: Splash(architecture, interpret=True),
    "triton": lambda architecture: Triton(architecture, interpret=True),
}


def layout(causal):
    """384 tokens. Branches are long enough that a whole block between a token and its root is skipped."""
    trunk, left, right, alone = random_ids(20, 250, 50, 30)
    rows = [[*trunk, 3, *left], [*trunk, 4, *right], alone] if causal else [left, trunk, right, alone]
    return batch_of([sample(ids) for ids in rows], share=causal, causal=causal)


def visible(batch, window, causal):
    """From parent links, which owes nothing to the kernels' rule."""
    positions, ends = batch.position_ids, batch.ends
    mask, path = np.zeros((len(ends), len(ends)), bool), []
    for token, position in enumerate(positions):
        path = [*path[:position], token]
        mask[token, path[-window:] if causal else slice(path[0], ends[token])] = True
    return mask


def dense(q, k, v, mask, cap, dropped=1.0, sinks=None):
    k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = jnp.einsum("qhd,khd->hqk", q, k)
    scores = scores if cap is None else cap * jnp.tanh(scores / cap)
    column = jnp.full(len(scores), -jnp.inf) if sinks is None else sinks
    scores = jnp.append(
        jnp.where(mask, scores, -jnp.inf), jnp.tile(column[:, None, None], (1, len(q), 1)), -1
    )
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores)[..., :-1] * dropped, v)


def inputs(tokens, size=24):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((tokens, heads, size), np.float32) / 2 for heads in (4, 2, 2, 4)]


def with_gradients(function, q, k, v, d_out, *more):
    def both(*inputs):
        out, pull = jax.vjp(function, *inputs)
        return out, *pull(d_out)

    return jax.jit(both)(q, k, v, *more)


def check(make, causal, window, cap, sinks=()):
    batch, kernel = layout(causal), make(attrs.evolve(LLAMA, causal=causal, attention_cap=cap))
    scope = Scope(jnp.asarray(batch.ends), jnp.asarray(batch.position_ids), jnp.array(window))
    arrays, mask = [*inputs(batch.sizes[0]), *sinks], visible(batch, window, causal)
    found = with_gradients(lambda q, k, v, *s: kernel(q, k, v, kernel.plan(scope), None, *s), *arrays)
    expected = with_gradients(lambda q, k, v, *s: dense(q, k, v, mask, cap, 1.0, *s), *arrays)
    for own, right in zip(found, expected, strict=True):
        assert_close(own, right, 1e-5)


SINKS = [np.array([-1, 0.5, 2, 4], np.float32)]


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(
    ("causal", "window", "cap", "sinks"),
    [(True, NO_WINDOW, None, ()), (True, 60, 1.5, SINKS), (False, NO_WINDOW, None, ())],
)
def test_values_and_gradients_equal_dense_attention(name, causal, window, cap, sinks):
    check(KERNELS[name], causal, window, cap, sinks)


def test_splash_hands_very_long_rows_to_blockwise(monkeypatch):
    monkeypatch.setattr(splash, "LONGEST", 256)
    check(Splash, True, 60, None, SINKS)


@pytest.mark.parametrize("causal", [True, False])
def test_only_blocks_that_a_sample_spans_are_visited(causal):
    batch = layout(causal)
    plan = jax.jit(Blockwise(attrs.evolve(LLAMA, causal=causal)).plan)(
        Scope(batch.ends, batch.position_ids, NO_WINDOW)
    )
    needed = visible(batch, NO_WINDOW, causal).reshape(6, 64, 6, 64).any((1, 3))
    visited = [row[:count].tolist() for row, count in zip(*jax.device_get(plan[1:3]), strict=True)]
    assert visited == [np.flatnonzero(row).tolist() for row in needed]


def test_dropout_drops_the_same_probabilities_in_both_passes():
    batch = batch_of([sample(ids) for ids in random_ids(90, 38)])
    kernel = Blockwise(attrs.evolve(LLAMA, dropouts=Dropouts(attention=0.25)))
    scope, mask = Scope(batch.ends, batch.position_ids, NO_WINDOW), visible(batch, NO_WINDOW, True)

    def attend(q, k, v):
        return kernel(q, k, v, kernel.plan(jax.tree.map(jnp.asarray, scope)), jax.random.key(1))

    # With one-hot values, the output is the probabilities that survived.
    q, k, v, d_out = inputs(128, size=128)
    one_hot = np.repeat(np.eye(128, dtype=np.float32)[:, None], 2, axis=1)
    survived = np.asarray(with_gradients(attend, q / 4, k, one_hot, d_out)[0]).swapaxes(0, 1) > 0
    assert survived[:, mask].mean() == pytest.approx(0.75, abs=0.02)
    expected = with_gradients(lambda *x: dense(*x, mask, None, survived / 0.75), q, k, v, d_out)
    for own, right in zip(with_gradients(attend, q, k, v, d_out), expected, strict=True):
        assert_close(own, right, 1e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_gpu_kernels_lower_to_triton(dtype):
    kernel, batch = Triton(attrs.evolve(LLAMA, attention_cap=30.0)), layout(True)

    def gradients(scope, *qkv):
        return jax.grad(lambda qkv: kernel(*qkv, kernel.plan(scope), None).astype(float).sum())(qkv)

    arrays = [x.astype(dtype) for x in inputs(384, size=96)[:3]]
    traced = jax.jit(gradients).trace(Scope(batch.ends, batch.position_ids, 60), *arrays)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("xla.gpu.triton") == 3


class Leaky(Blockwise):
    def plan(self, scope):
        return super().plan(scope._replace(ends=jnp.full_like(scope.ends, len(scope.ends))))


class Sinkless(Blockwise):
    def __call__(self, q, k, v, plan, key):
        return super().__call__(q, k, v, plan, key)


class Forgetful(Blockwise):
    def __call__(self, q, k, v, plan, key, sinks):
        return super().__call__(q, k, v, plan, key, jax.lax.stop_gradient(sinks))


@pytest.fixture
def registered():
    entries = {"leaky": Leaky, "sinkless": Sinkless, "forgetful": Forgetful, "emulated": KERNELS["triton"]}
    for name, kernel in entries.items():
        Registry.do_register("attention", kernel, name, backend="jax")
    yield
    for name in entries:
        Registry.unregister("attention", name, backend="jax")


def test_a_fused_kernel_is_used_only_if_it_agrees_with_blockwise(registered, monkeypatch, caplog):
    def choose(name):
        return choice.choose_kernel(name, LLAMA, "gpu", jnp.float32, checked=[(2, 8)])

    assert isinstance(choose("emulated"), Triton)
    with caplog.at_level(logging.INFO, "crosstune.jax"):
        # No GPU is here, so the real kernel fails as it would with a bad driver.
        assert jax.default_backend() != "cpu" or type(choose("auto")) is Blockwise
        monkeypatch.setitem(choice.FASTEST, "gpu", "leaky")
        assert type(choose("auto")) is Blockwise
    assert "differ from blockwise" in caplog.text
    with pytest.raises(UserError, match="needs a TPU"):
        choose("splash")


@pytest.mark.parametrize(
    ("name", "reason"), [("sinkless", "no attention sinks"), ("forgetful", "differ from")]
)
def test_a_kernel_that_lacks_sinks_or_their_gradient_is_refused(name, reason, registered):
    with pytest.raises(UserError, match=reason):
        choice.choose_kernel(name, describe(tiny_config("gpt_oss")), "cpu", jnp.float32, checked=[(2, 8)])
