"""Qwen3.5's gated delta net in fewer passes over memory. Only GPUs have a fused kernel for it.

transformers pads a sequence to whole chunks, and transposes and rescales all of it several times. Here the
tokens stay in rows, and each chunk is finished while it is in the processor's cache.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from crosstune_torch.cpu.fused_functions import convolve_silu, rms_norm, swiglu
from crosstune_torch.recurrent.mixer import Carry

CHUNK = 64
UNIT_EPSILON = 1e-6
"""Added to the squared length of a query or key, before it is divided by its length."""


def delta_net(layer: Any, x: Tensor, carry: Carry | None) -> Any:
    """One sequence [1, T, width] through `layer`, from the state in `carry`, which this updates."""
    mixed = _convolved(layer, layer.in_proj_qkv(x)[0], carry)
    log_decay = -layer.A_log.exp() * functional.softplus(layer.in_proj_a(x)[0] + layer.dt_bias)
    beta = layer.in_proj_b(x)[0].sigmoid()
    carried = carry.get_recurrent_state(layer.layer_idx) if carry else None
    state, outputs = None if carried is None else carried[0], []
    for qkv, *gates in zip(mixed.split(CHUNK), log_decay.split(CHUNK), beta.split(CHUNK), strict=True):
        q, k, v = _heads(layer, qkv)
        out, state = _delta_rule(state, q, k, v, *(gate.T[..., None] for gate in gates))
        outputs.append(out.transpose(0, 1))
    if carry and state is not None:
        carry.update_recurrent_state(state[None], layer.layer_idx)
    # Dividing the queries by the root of their size would come to the same as this larger epsilon.
    normed = rms_norm(torch.cat(outputs), layer.norm.weight, layer.norm.variance_epsilon * layer.head_k_dim)
    return layer.out_proj(swiglu(layer.in_proj_z(x), normed.flatten(1)[None], None))


def _convolved(layer: Any, rows: Tensor, carry: Carry | None) -> Tensor:
    """[T, channels], after any earlier rows that `carry` holds."""
    taps, count = layer.conv1d.weight[:, 0].T.contiguous(), len(rows)
    if carry:
        last = rows[-len(taps) :]
        joined = carry.update_conv_state(last.T[None], layer.layer_idx, conv_kernel_size=len(taps))
        rows = torch.cat([joined[0].T[: -len(last)], rows])
    return convolve_silu(rows, taps, count)


def _heads(layer: Any, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[C, channels] -> queries and keys of length 1, and values, each [value heads, C, size]."""
    size, heads = layer.head_k_dim, layer.num_v_heads
    qk, v = qkv.split([2 * layer.key_dim, layer.value_dim], dim=1)
    qk = rms_norm(qk.unflatten(1, (-1, size)), qk.new_full([size], size**-0.5), UNIT_EPSILON / size)
    if heads > layer.num_k_heads:
        qk = qk.repeat_interleave(heads // layer.num_k_heads, dim=1)
    q, k = qk.transpose(0, 1).chunk(2)
    return q, k, v.unflatten(1, (heads, -1)).transpose(0, 1)


def _delta_rule(
    state: Tensor | None, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """A chunk's outputs and its last state [heads, key size, value size]. The gates are [heads, C, 1].

    Each token does `S <- decay * S;  u = beta * (v - k S);  S <- S + outer(k, u)` and gives `q S`. So its
    correction `u` depends on those before it, and together they solve a triangular system.
    """
    depth = log_decay.cumsum(1)
    decays, since_start = (depth - depth.mT).tril().exp().tril(), depth.exp()
    overlaps, identity = (k @ k.mT) * (decays * beta), torch.eye(q.shape[1])
    inverse = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True)
    unknown = v if state is None else torch.addcmul(v, since_start, k @ state, value=-1)
    corrections = (inverse * beta.mT) @ unknown
    out, written = ((q @ k.mT) * decays) @ corrections, (k * decays[:, -1, :, None]).mT
    if state is None:
        return out, written @ corrections
    return out.addcmul(since_start, q @ state), (state * since_start[:, -1:]).baddbmm(written, corrections)
