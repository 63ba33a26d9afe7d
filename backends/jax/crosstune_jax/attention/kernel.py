"""What an attention kernel must do, and the one definition of which token sees which."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from crosstune_jax.sharding import row_by_row

NO_WINDOW = 2**30
MASKED = -1e30
"""The score of a hidden key. It is finite, so a block in which a query sees nothing gives no NaN."""


class Scope(NamedTuple):
    """What decides, in one row of T tokens, which see which."""

    ends: Array
    """[T]"""
    positions: Array
    """[T]"""
    window: Array
    """[]"""


class Settings(Protocol):
    """What the built-in kernels read of a model's `Architecture`. A kernel is given the whole of it."""

    @property
    def causal(self) -> bool: ...
    @property
    def heads(self) -> int: ...
    @property
    def kv_heads(self) -> int: ...
    @property
    def head_size(self) -> int: ...
    @property
    def attention_cap(self) -> float | None: ...
    @property
    def has_sinks(self) -> bool: ...
    @property
    def dropouts(self) -> Any: ...


class Kernel(Protocol):
    """An entry of the category `attention`. Its methods run on one device, for one row of T tokens."""

    def __init__(self, architecture: Settings) -> None: ...

    @property
    def multiple(self) -> int:
        """T is always a multiple of this."""

    def why_not(self, platform: str) -> str | None:
        """Why it can't run this architecture on this kind of device; None if it can."""

    def plan(self, scope: Scope) -> Any:
        """Arrays that all the layers with this window can share."""

    def __call__(self, q: Array, k: Array, v: Array, plan: Any, key: Array | None) -> Array:
        """Scaled queries [T, heads, size], and keys and values [T, kv_heads, size] -> [T, heads, size].

        `key` is given when attention dropout applies. A kernel that also takes the keyword `sinks` [heads]
        can run models that have them: each is one more score in its head's softmax, with no value.
        """


def attend(
    kernel: Kernel, q: Array, k: Array, v: Array, plan: Any, key: Array | None, sinks: Array | None = None
) -> Array:
    """Run `kernel` on R rows. Each device skips the blocks that its own rows don't need."""
    keys = None if key is None else jax.random.split(key, (len(k), 1, q.shape[2]))
    sinks = None if sinks is None else jnp.broadcast_to(sinks, (len(k), 1, len(sinks)))

    def one(by_head: Any, plan: Any) -> Array:
        k, v, q, keys, sinks = by_head
        return call(
            kernel, q, k, v, plan, None if keys is None else keys[0, 0], None if sinks is None else sinks[0]
        )

    return row_by_row(one, (k, v, q, keys, sinks), plan)


def call(
    kernel: Any, q: Array, k: Array, v: Array, plan: Any, key: Array | None, sinks: Array | None
) -> Array:
    """A kernel need not know of sinks unless the model has them."""
    out: Array = kernel(q, k, v, plan, key) if sinks is None else kernel(q, k, v, plan, key, sinks=sinks)
    return out


def with_sinks(out: Array, normalisers: Array, sinks: Array | None) -> tuple[Array, Array]:
    """Outputs [..., size] and log-sum-exps [...] once each softmax has one more score, which has no value."""
    if sinks is None:
        return out, normalisers
    kept = jax.nn.sigmoid(normalisers - sinks)[..., None]
    return (out * kept).astype(out.dtype), jnp.logaddexp(normalisers, sinks)


def sink_gradients(sinks: Array | None, normalisers: Array, means: Array) -> Array | None:
    """`means` are, for each query, the product of its output and that output's gradient."""
    return None if sinks is None else -jnp.exp(sinks - normalisers) * means


def sees(
    q: Array, k: Array, q_scope: Scope, k_scope: Scope, causal: bool, ahead: Array | None = None
) -> Array:
    """Whether the tokens stored at `q` see those stored at `k`. The scopes are theirs; all broadcast."""
    if not causal:
        return q_scope.ends == k_scope.ends
    last = q if ahead is None else q + ahead
    return (k <= last) & (q < k_scope.ends) & (q_scope.positions - k_scope.positions < q_scope.window)


def live_blocks(scope: Scope, size: int, causal: bool, ahead: Array | None = None) -> Array:
    """[T / size, T / size] False where no query of one block sees any key of another."""
    ends, positions = scope.ends.reshape(-1, size), scope.positions.reshape(-1, size)
    starts = jnp.arange(len(ends)) * size
    reaches = starts[:, None] < ends.max(1)
    if not causal:
        return reaches & reaches.T
    near = positions.min(1)[:, None] - positions.max(1) < scope.window
    last = starts if ahead is None else (jnp.arange(len(ahead)) + ahead).reshape(-1, size).max(1)
    return (starts <= last[:, None]) & reaches & near


def listed(live: Array) -> tuple[Array, Array]:
    """For each row of `live`: its columns with the true ones first, and how many those are."""
    return jnp.argsort(~live, axis=1, stable=True), live.sum(1)


def soft_cap(x: Array, cap: float | None) -> Array:
    return x if cap is None else cap * jnp.tanh(x / cap)
