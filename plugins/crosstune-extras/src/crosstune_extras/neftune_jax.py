"""Reaching the native model on jax: it is a Flax NNX module, which is copied whenever a step is traced."""

from typing import Any

import jax
import jax.numpy as jnp

from crosstune import Run, SFTTrainer
from crosstune_extras.neftune import NEFTuneConfig
from crosstune_jax import Mode, Model


class JaxNEFTuneTrainer(SFTTrainer):
    config_class = NEFTuneConfig

    def adapt_model(self, model: Model) -> None:
        alpha = self.config.neftune_noise_alpha

        # A copy keeps its class, so a subclass is the way to change what a method does.
        class NoisyModel(Model):
            def embed(self, tokens: Any, mode: Mode) -> jax.Array:
                """[R, T] -> [R, T, width]"""
                embedded: jax.Array = super().embed(tokens, mode)
                if not mode.training:
                    return embedded
                bound = alpha / jnp.sqrt(jax.vmap(_sample_lengths)(tokens.position_ids) * embedded.shape[-1])
                noise = jax.random.uniform(mode.key(), embedded.shape, minval=-1)
                return jnp.add(embedded, noise * bound[..., None])

        model.__class__ = NoisyModel

    def on_end(self, run: Run) -> None:
        run.model.__class__ = Model


def _sample_lengths(positions: jax.Array) -> jax.Array:
    """[T] -> [T] The length of each token's sample."""
    samples = jnp.cumsum(positions == 0) - 1
    return jnp.bincount(samples, length=len(positions))[samples]
