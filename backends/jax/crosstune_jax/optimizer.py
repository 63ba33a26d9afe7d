"""Clipping and the update, and optimiser state under the names that every backend uses."""

from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from crosstune import Registry
from crosstune.backend import EngineOptions, Tensor, decays
from crosstune_jax.models.weight import Label, Values, Weight
from crosstune_jax.sharding import DATA
from crosstune_jax.tensors import to_devices, to_host

SLOTS = {"mu": "exp_avg", "nu": "exp_avg_sq"}


def adamw(options: EngineOptions, decayed: Mapping[str, bool]) -> Any:
    """An entry of the category `optimizer`: an optax transformation at a learning rate of 1."""
    betas = options.adam_beta1, options.adam_beta2
    return optax.adamw(1.0, *betas, options.adam_epsilon, weight_decay=options.weight_decay, mask=decayed)


class Optimizer:
    """It holds no arrays. Gradients have a leading `data` axis, which is summed here, once a step."""

    def __init__(self, options: EngineOptions, trained: Mapping[str, Weight], mesh: Mesh) -> None:
        self._labels = {name: weight.label for name, weight in trained.items()}
        self._max_norm = options.max_grad_norm
        decayed = {name: decays(name, len(label.axes)) for name, label in self._labels.items()}
        self._transform = Registry.create("optimizer", options.optim, options, decayed, backend="jax")
        values = {name: weight.get_value() for name, weight in trained.items()}

        def gradient(value: Any) -> Any:
            sharding = NamedSharding(mesh, P(DATA, *value.sharding.spec))
            return jax.ShapeDtypeStruct((mesh.shape[DATA], *value.shape), value.dtype, sharding=sharding)

        def slot(path: Any, leaf: Any) -> Any:
            value = values.get(getattr(path[-1], "key", ""))
            sharding = value.sharding if value is not None and value.shape == leaf.shape else whole
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        whole = NamedSharding(mesh, P())
        self.gradient_shapes = jax.tree.map(gradient, values)
        self.state_shapes = jax.tree.map_with_path(slot, jax.eval_shape(self._transform.init, values))
        kept = shardings((values, self.state_shapes, self.gradient_shapes))
        self.init = jax.jit(self._transform.init, out_shardings=kept[1])
        self.zero_gradients = jax.jit(self._zeros, out_shardings=kept[2])
        self.update = jax.jit(self._update, donate_argnums=(0, 1), out_shardings=(*kept[:2], whole))
        # A program that read the gradients and cleared them too would first copy them all.
        self.clear = jax.jit(
            lambda _: self._zeros(), donate_argnums=0, keep_unused=True, out_shardings=kept[2]
        )

    def tensors(self, state: Any) -> Iterator[tuple[str, Tensor]]:
        for path, leaf in jax.tree.leaves_with_path(state):
            if (label := self._label(path, leaf)) is not None:
                yield from to_host(label, leaf)

    def from_tensors(self, tensors: Mapping[str, Tensor], step: int) -> Any:
        def read(path: Any, like: Any) -> Array:
            if (label := self._label(path, like)) is None:
                return to_devices(Label("count", ()), like, lambda name: np.array(step))
            return to_devices(label, like, tensors.__getitem__)

        return jax.tree.map_with_path(read, self.state_shapes)

    def _label(self, path: Any, leaf: Any) -> Label | None:
        """None for a count of steps, which the checkpoint already has."""
        name = getattr(path[-1], "key", "")
        field = next((key.name for key in reversed(path) if hasattr(key, "name")), "state")
        if name in self._labels and leaf.shape == self.gradient_shapes[name].shape[1:]:
            return attrs.evolve(self._labels[name], name=f"{name}.{SLOTS.get(field, field)}")
        if field == "count" and not leaf.shape:
            return None
        return Label(jax.tree_util.keystr(path, simple=True, separator="."), ())

    def _zeros(self) -> Values:
        return {name: jnp.zeros(like.shape, like.dtype) for name, like in self.gradient_shapes.items()}

    def _update(
        self, trained: Values, state: Any, gradients: Values, rate: Array, loss: Array
    ) -> tuple[Values, Any, Array]:
        """New weights and state, and the norm before clipping."""
        summed = {name: gradient.sum(0) for name, gradient in gradients.items()}
        norm = optax.tree.norm(summed)
        clip = jnp.minimum(self._max_norm / (norm + 1e-6), 1.0) if self._max_norm else 1.0
        changes, new_state = self._transform.update(optax.tree.scale(clip, summed), state, trained)
        new = optax.tree.add_scale(trained, rate, changes), new_state
        sound = jnp.isfinite(norm) & jnp.isfinite(loss)
        trained, state = optax.tree.where(sound, new, (trained, state))
        return trained, state, norm


def shardings(arrays: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding, arrays)
