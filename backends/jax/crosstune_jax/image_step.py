"""What is compiled for images, apart from the text: each program takes R pieces of one shape.

`values` are all the model's weights. A `seed` is given in training, and draws the same dropout each time.
"""

from typing import Any

import attrs
import jax
import jax.numpy as jnp
from jax import Array

from crosstune_jax.cpu import tuning
from crosstune_jax.mode import Mode
from crosstune_jax.models.vision.encoder import ImageEncoder
from crosstune_jax.models.vision.patches import Patches
from crosstune_jax.step import Step
from crosstune_jax.weight import Values, bind


@attrs.frozen(eq=False)
class ImageStep:
    step: Step

    def tower(self, values: Values, patches: Patches, seed: Array | None, adapter: bool) -> Array:
        """[R, P, width]"""
        recompute = self.step.budget.checkpoints(patches.real.shape[1])
        mode = attrs.evolve(self._mode(seed, 0, adapter), recompute=recompute)
        return self._encoder(values, adapter).tower(patches, mode)

    def project(self, values: Values, states: Array, seed: Array | None, adapter: bool) -> Array:
        """fp32 [R, rows, the text's width]"""
        return (
            self._encoder(values, adapter).projector(states, self._mode(seed, 1, adapter)).astype(jnp.float32)
        )

    def pull(self, gradients: Values, values: Values, start: Any, seed: Array, d_features: Array) -> Values:
        """Add to `gradients`. `start` is the tower's states if it is frozen, and otherwise the patches."""

        def features(trained: Values) -> Array:
            own = values | trained
            states = self.tower(own, start, seed, True) if isinstance(start, Patches) else start
            return self.project(own, states, seed, True)

        (found,) = jax.vjp(features, {name: values[name] for name in gradients})[1](d_features)
        # This is already summed over the copies of the model, and the update will sum over them again.
        return {name: each + found[name] / len(each) for name, each in gradients.items()}

    def _encoder(self, values: Values, adapter: bool) -> ImageEncoder:
        model = bind(self.step.model, values)
        encoder = (model.with_copies() if adapter else model).image_encoder
        assert encoder is not None
        return encoder

    def _mode(self, seed: Array | None, part: int, adapter: bool) -> Mode:
        mode = Mode(dtype=self.step.dtype, adapter=adapter)
        if seed is not None:
            mode.seed = jax.random.wrap_key_data(seed, impl=tuning.random_generator(self.step.mesh))
        return mode.at(jnp.array(part))
