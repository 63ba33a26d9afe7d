"""The blocks that mix tokens: attention, the gated delta net, and a gated short convolution."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, ShapeDtypeStruct

from crosstune_jax.mode import Mode
from crosstune_jax.models.architecture import ACTIVATIONS
from crosstune_jax.models.blocks import Block, normalized, through
from crosstune_jax.models.context import Context
from crosstune_jax.models.rope import rotate
from crosstune_jax.models.site import Site


class Mixer(Block):
    """Called as `mixer(x, context, mode)`, from [R, T, width] to the same."""

    def __init__(self, site: Site) -> None:
        self.name, self.architecture = f"{site.layer} mixer", site.architecture

    def cache(self, dtype: Any) -> dict[str, ShapeDtypeStruct]:
        """What one layer keeps in order to continue a sequence: for each token if it attends, else in all."""
        raise NotImplementedError


class Attention(Mixer):
    def __init__(
        self,
        site: Site,
        *,
        kv_heads: int | None = None,
        head_size: int | None = None,
        gated: bool = False,
        values_are_keys: bool = False,
        normalizes_values: bool = False,
        shares: str | None = None,
        reuses: bool = False,
        sharpening: tuple[float, int] | None = None,
    ) -> None:
        """
        Args:
            gated: The queries' projection also gives a gate on each head's output.
            values_are_keys: Values start from the keys' projection.
            shares: A name under which the keys and values are left for later layers, or found if `reuses`.
            sharpening: `(beta, length)`. Queries grow by `1 + beta log(1 + position // length)`.
        """
        super().__init__(site)
        a = site.architecture
        self.kv_heads, self.head_size = kv_heads or a.kv_heads, head_size or a.head_size
        self.gated, self.normalizes_values, self.sharpening = gated, normalizes_values, sharpening
        self.shares, self.reuses = shares, reuses
        queries, keys, fused = a.heads * self.head_size, self.kv_heads * self.head_size, site.has("qkv")

        self.qkv = site.linear("qkv", a.width, queries + 2 * keys) if fused else None
        self.q = None if fused else site.linear("q", a.width, 2 * queries if gated else queries)
        self.k = None if fused or reuses else site.linear("k", a.width, keys)
        self.v = None if fused or reuses or values_are_keys else site.linear("v", a.width, keys)
        self.q_norm = site.norm("q_norm", self.head_size)
        self.k_norm = None if reuses else site.norm("k_norm", self.head_size)
        self.sinks = nnx.data(site.tensor("sinks", a.heads) if a.has_sinks else None)
        self.out = site.linear("attention_out", queries, a.width, last=True)

    def __call__(self, x: Array, context: Context, mode: Mode) -> Array:
        a, rotation = self.architecture, context.rotation()
        q, *keys_and_values = self._project(x, mode)
        if self.gated:
            q, gate = jnp.split(q, 2, axis=-1)
        q = through(self.q_norm, q, mode) * jnp.array(a.scales, jnp.float32)[context.index]
        if self.sharpening is not None:
            beta, length = self.sharpening
            q *= 1 + beta * jnp.log1p(context.positions // length)[..., None, None]
        q = rotate(q, rotation).astype(mode.dtype)

        if self.reuses:
            k, v = context.carried[f"shared {self.shares}"]
        else:
            k, v = keys_and_values
            k = rotate(through(self.k_norm, k, mode), rotation)
            v = normalized(v, a.epsilon) if self.normalizes_values else v
            k, v = k.astype(mode.dtype), v.astype(mode.dtype)
            if self.shares:
                context.carried[f"shared {self.shares}"] = k, v

        y = context.attend(q, k, v, None if self.sinks is None else self.sinks[...], mode)
        if self.gated:
            y *= jax.nn.sigmoid(gate)
        return self.out(y.reshape(*x.shape[:2], -1), mode)

    def cache(self, dtype: Any) -> dict[str, ShapeDtypeStruct]:
        like = ShapeDtypeStruct((self.kv_heads, self.head_size), dtype)
        return {"keys": like, "values": like}

    def shared_placeholders(self, rows: int, keys: int, dtype: Any) -> dict[str, Any]:
        """What `Context.carried` must start with, since a loop's carry keeps its form."""
        if not self.shares:
            return {}
        return {f"shared {self.shares}": (jnp.zeros((rows, keys, self.kv_heads, self.head_size), dtype),) * 2}

    def _project(self, x: Array, mode: Mode) -> list[Array]:
        """Queries [R, T, heads, ...], and unless it reuses them, keys and values [R, T, kv_heads, size]."""
        heads = self.architecture.heads
        if self.qkv is not None:
            flat = jnp.split(
                self.qkv(x, mode), [self.head_size * n for n in (heads, heads + self.kv_heads)], -1
            )
        else:
            flat = [through(self.q, x, mode)]
            if self.k is not None:
                flat.append(self.k(x, mode))
                flat.append(flat[-1] if self.v is None else self.v(x, mode))
        counts = heads, self.kv_heads, self.kv_heads
        return [each.reshape(*x.shape[:2], count, -1) for each, count in zip(flat, counts, strict=False)]


class Convolution(Block):
    """Causal, and with a filter of its own for each channel."""

    def __init__(self, site: Site, part: str, channels: int, width: int) -> None:
        self.name, self.earlier = site.name(part), (width - 1, channels)
        self.weight = site.tensor(part, channels, 1, width, suffix=".weight")
        biased = part in site.architecture.biased
        self.bias = nnx.data(site.tensor(part, channels, suffix=".bias") if biased else None)

    def __call__(self, x: Array, context: Context) -> Array:
        """[R, T, channels] -> the same, in fp32"""
        y = context.convolve(x, self.weight[...][:, 0].T)
        return y if self.bias is None else y + self.bias[...]

    def cache(self) -> dict[str, ShapeDtypeStruct]:
        return {"inputs": ShapeDtypeStruct(self.earlier, jnp.float32)}


class GatedDeltaNet(Mixer):
    """Linear attention. Each head has a matrix that maps keys to values, which every token corrects."""

    def __init__(
        self, site: Site, *, key_heads: int, key_size: int, value_heads: int, value_size: int, taps: int
    ) -> None:
        super().__init__(site)
        width, keys, values = site.architecture.width, key_heads * key_size, value_heads * value_size
        self.key_heads, self.key_size = key_heads, key_size
        self.value_heads, self.value_size = value_heads, value_size
        self.qkv = site.linear("delta_qkv", width, 2 * keys + values)
        self.convolution = Convolution(site, "delta_convolution", 2 * keys + values, taps)
        self.beta = site.linear("delta_beta", width, value_heads)
        self.step = site.linear("delta_step", width, value_heads)
        self.step_bias = site.tensor("delta_step_bias", value_heads)
        self.log_rate = site.tensor("delta_log_rate", value_heads)
        self.norm = site.norm("delta_norm", value_size, "rms")
        self.gate = site.linear("delta_gate", width, values)
        self.out = site.linear("delta_out", values, width, last=True)

    def __call__(self, x: Array, context: Context, mode: Mode) -> Array:
        def heads(flat: Array, size: int) -> Array:
            return flat.reshape(*x.shape[:2], -1, size)

        def unit(flat: Array) -> Array:
            each = heads(flat, self.key_size)
            return each * jax.lax.rsqrt(jnp.square(each).sum(-1, keepdims=True) + 1e-6)

        keys = self.key_heads * self.key_size
        mixed = ACTIVATIONS[self.architecture.activation](self.convolution(self.qkv(x, mode), context))
        q, k, v = jnp.split(mixed, [keys, 2 * keys], axis=-1)
        q, k, v = unit(q) * self.key_size**-0.5, unit(k), heads(v, self.value_size)
        beta = jax.nn.sigmoid(self.beta(x, mode).astype(jnp.float32))
        log_decay = -jnp.exp(self.log_rate[...]) * jax.nn.softplus(self.step(x, mode) + self.step_bias[...])
        y = context.delta_rule(
            q.astype(mode.dtype), k.astype(mode.dtype), v.astype(mode.dtype), log_decay, beta
        )
        y = through(self.norm, y, mode) * jax.nn.silu(heads(self.gate(x, mode), self.value_size))
        return self.out(y.reshape(*x.shape[:2], -1), mode)

    def cache(self, dtype: Any) -> dict[str, ShapeDtypeStruct]:
        state = ShapeDtypeStruct((self.value_heads, self.key_size, self.value_size), jnp.float32)
        return self.convolution.cache() | {"state": state}


class ShortConvolution(Mixer):
    """A convolution between two gates."""

    def __init__(self, site: Site, *, taps: int) -> None:
        super().__init__(site)
        width = site.architecture.width
        self.gates = site.linear("convolution_in", width, 3 * width)
        self.convolution = Convolution(site, "convolution", width, taps)
        self.out = site.linear("convolution_out", width, width, last=True)

    def __call__(self, x: Array, context: Context, mode: Mode) -> Array:
        before, after, x = jnp.split(self.gates(x, mode), 3, axis=-1)
        return self.out(after * self.convolution(before * x, context), mode)

    def cache(self, dtype: Any) -> dict[str, ShapeDtypeStruct]:
        return self.convolution.cache()
