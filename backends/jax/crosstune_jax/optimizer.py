"""Clipping and the update, and optimiser state under the names that every backend uses."""

from collections import Counter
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

from crosstune import Registry, UserError
from crosstune.backend import (
    Adapter,
    EngineOptions,
    Tensor,
    Trained,
    choose_rules,
    decays,
    named_rule,
    own_value,
    rate_scales,
)
from crosstune_jax.models.naming import Naming
from crosstune_jax.optimizer_rules import following
from crosstune_jax.sharding import DATA
from crosstune_jax.tensors import to_devices, to_host
from crosstune_jax.weight import Label, Values, Weight

SLOTS = {"mu": "exp_avg", "nu": "exp_avg_sq"}


def adamw(options: EngineOptions, decayed: Mapping[str, bool]) -> Any:
    """An entry of the category `optimizer`: an optax transformation at a learning rate of 1."""
    betas = options.adam_beta1, options.adam_beta2
    return optax.adamw(1.0, *betas, options.adam_epsilon, weight_decay=options.weight_decay, mask=decayed)


class Optimizer:
    """It holds no arrays. Gradients have a leading `data` axis, which is summed here, once a step."""

    def __init__(
        self,
        options: EngineOptions,
        trained: Mapping[str, Weight],
        mesh: Mesh,
        naming: Naming,
        adapter: Adapter | None,
    ) -> None:
        self._options, self._weights, self._naming = options, trained, naming
        self._labels = {name: weight.label for name, weight in trained.items()}
        self._max_norm, self._rule = options.max_grad_norm, named_rule(options, "jax")
        self.is_built_in = options.optim == "adamw" or self._rule is not None
        decayed = {name: decays(name, len(label.axes)) for name, label in self._labels.items()}
        if self._rule:
            tensors = {name: _described(weight, naming) for name, weight in trained.items()}
            rules = choose_rules(self._rule, options, tensors, adapter)
            self._transform = following(rules, options.weight_decay, decayed)
        else:
            self._transform = Registry.create("optimizer", options.optim, options, decayed, backend="jax")
        values = {name: weight.get_value() for name, weight in trained.items()}

        def gradient(value: Any) -> Any:
            sharding = NamedSharding(mesh, P(DATA, *value.sharding.spec))
            return jax.ShapeDtypeStruct((mesh.shape[DATA], *value.shape), value.dtype, sharding=sharding)

        def slot(path: Any, leaf: Any) -> Any:
            value = values.get(_last_key(path))
            sharding = value.sharding if value is not None and value.shape == leaf.shape else whole
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        whole = NamedSharding(mesh, P())
        self.gradient_shapes = jax.tree.map(gradient, values)
        self.state_shapes = jax.tree.map_with_path(slot, jax.eval_shape(self._transform.init, values))
        kept = shardings((values, self.state_shapes, self.gradient_shapes))
        self.init = jax.jit(self._init, out_shardings=kept[1])
        self.zero_gradients = jax.jit(self._zeros, out_shardings=kept[2])
        self.update = jax.jit(self._update, donate_argnums=(0, 1), out_shardings=(*kept[:2], whole))
        # A program that read the gradients and cleared them too would first copy them all.
        self.clear = jax.jit(
            lambda _: self._zeros(), donate_argnums=0, keep_unused=True, out_shardings=kept[2]
        )

    def tensors(self, state: Any) -> Iterator[tuple[str, Tensor]]:
        for label, leaf in zip(self._state_labels(), jax.tree.leaves(state), strict=True):
            # A built-in optimiser's count of steps is the checkpoint's own.
            if not (self.is_built_in and _is_count(label)):
                yield from to_host(label, jax.random.key_data(leaf) if _is_key(leaf) else leaf)

    def from_tensors(self, tensors: Mapping[str, Tensor], step: int) -> Any:
        def stored(name: str) -> Tensor:
            if name not in tensors:
                raise UserError(
                    f"The checkpoint's optimiser state has no {name}. Resume on the backend that wrote it."
                )
            return tensors[name]

        def read(label: Label, like: Any) -> Any:
            if _is_count(label) and label.name not in tensors:
                return to_devices(label, like, lambda name: np.array(step))
            if _is_key(like):
                key = jax.random.wrap_key_data(jnp.asarray(stored(label.name)), dtype=like.dtype)
                return jax.device_put(key, like.sharding)
            return to_devices(label, like, stored)

        leaves, structure = jax.tree.flatten(self.state_shapes)
        return jax.tree.unflatten(structure, map(read, self._state_labels(), leaves))

    def _state_labels(self) -> list[Label]:
        """For each leaf of the state, `<weight>.<slot>` if that tells it apart, and otherwise its path."""
        leaves = jax.tree.leaves_with_path(self.state_shapes)
        by_slot = [self._slot_label(path, leaf) for path, leaf in leaves]
        uses = Counter(by_slot)
        return [
            label
            if label and uses[label] == 1
            else Label(jax.tree_util.keystr(path, simple=True, separator="."), ())
            for label, (path, _) in zip(by_slot, leaves, strict=True)
        ]

    def _slot_label(self, path: Any, leaf: Any) -> Label | None:
        name = _last_key(path)
        if self._rule and name:
            return attrs.evolve(self._labels[name], name=f"{name}.{path[-2].key}")
        if name not in self._labels or leaf.shape != self.gradient_shapes[name].shape[1:]:
            return None
        field = next((key.name for key in reversed(path) if hasattr(key, "name")), "state")
        return attrs.evolve(self._labels[name], name=f"{name}.{SLOTS.get(field, field)}")

    def _init(self, trained: Values) -> Any:
        self._rate_scales()  # A mistake in them shows now, and not after the step is compiled.
        return self._transform.init(trained)

    def _rate_scales(self) -> dict[str, Tensor] | None:
        """For each weight, a factor for each layer of its stack, shaped to multiply it."""
        if not own_value(self._options, "lr_scales"):
            return None
        stored_names = {
            (name, index): self._naming.parts(own, weight.tensor_shape)
            for name, weight in self._weights.items()
            for index, own in weight.label.tensors()
        }
        scales = {}
        for name, label in self._labels.items():
            stack = label.stack.shape if label.stack else ()
            scales[name] = np.ones(stack + (1,) * len(label.axes), np.float32)
        for (name, index), scale in rate_scales(self._options, stored_names).items():
            scales[name][index] = scale
        return scales

    def _zeros(self) -> Values:
        return {name: jnp.zeros(like.shape, like.dtype) for name, like in self.gradient_shapes.items()}

    def _update(
        self, trained: Values, state: Any, gradients: Values, rate: Array, loss: Array, loss_scale: Array
    ) -> tuple[Values, Any, Array]:
        """New weights and state, and the norm before clipping. `loss_scale` is divided out first."""
        summed = {name: gradient.sum(0) for name, gradient in gradients.items()}
        norm = optax.tree.norm(summed) / loss_scale
        clip = jnp.minimum(self._max_norm / (norm + 1e-6), 1.0) if self._max_norm else 1.0
        changes, new_state = self._transform.update(
            optax.tree.scale(clip / loss_scale, summed), state, trained
        )
        if scales := self._rate_scales():
            changes = jax.tree.map(jnp.multiply, changes, scales)
        new = optax.tree.add_scale(trained, rate, changes), new_state
        sound = jnp.isfinite(norm) & jnp.isfinite(loss)
        trained, state = optax.tree.where(sound, new, (trained, state))
        return trained, state, norm


def _described(weight: Weight, naming: Naming) -> Trained:
    _, own = next(weight.label.tensors())
    names, shape = naming.parts(own, weight.tensor_shape), weight.tensor_shape
    return Trained(names[0], shape, 0 if names == [naming.renamed(own)] else len(names) // shape[0])


def _last_key(path: Any) -> Any:
    return getattr(path[-1], "key", "") if path else ""


def _is_count(label: Label) -> bool:
    return not label.axes and "count" in label.name.split(".")


def _is_key(leaf: Any) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def shardings(arrays: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding, arrays)
