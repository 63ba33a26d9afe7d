"""A step's functions under `jit`: what each donates, and where its results live."""

import contextlib
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from crosstune.backend import Chooser, Draws, EngineOptions, Tensor
from crosstune_jax.cpu import tuning
from crosstune_jax.image_step import ImageStep
from crosstune_jax.models.cached import empty_cache, extend
from crosstune_jax.optimizer import Optimizer, shardings
from crosstune_jax.sharding import REPLICAS
from crosstune_jax.step import Step


class Programs:
    """These need only the shapes of the weights. Each compiles when first called, under `running`."""

    def __init__(self, step: Step, options: EngineOptions) -> None:
        self._step = step
        origin = step.model.origin
        self.optimizer = Optimizer(options, step.model.trained(), step.mesh, origin.naming, origin.adapter)
        self.by_replica = NamedSharding(step.mesh, P(REPLICAS))
        # Small results are replicated, so that every process can read them.
        whole, gradients = NamedSharding(step.mesh, P()), shardings(self.optimizer.gradient_shapes)
        jit = partial(jax.jit, compiler_options=tuning.compiler_options(step.platform))
        self.accumulate = jit(step.accumulate, donate_argnums=0, out_shardings=(gradients, whole, whole))
        self.evaluate = jit(step.evaluate, out_shardings=whole)
        self.predict = jit(step.predict, out_shardings=whole)
        self.route = jit(step.route, out_shardings=whole)
        images, encoder = ImageStep(step), step.model.image_encoder
        of_images = {
            n: gradients[n]
            for n, w in step.model.trained().items()
            if encoder and w.label.is_in(encoder.modules)
        }
        self.tower = jit(images.tower, static_argnums=3, out_shardings=self.by_replica)
        self.project = jit(images.project, static_argnums=3, out_shardings=whole)
        self.pull = jit(images.pull, donate_argnums=0, out_shardings=of_images)
        self.empty_cache = jax.jit(partial(empty_cache, step.model, step.dtype), static_argnums=(0, 1, 2))
        self.extend = jit(
            partial(extend, step.model, step.mesh, step.dtype), donate_argnums=1, static_argnums=5
        )
        # Apart from the model, so that other rules of sampling compile only this.
        self.choose = jit(_choose, static_argnums=0, out_shardings=whole)
        self.first_row = jax.jit(lambda logits: logits[0, 0], out_shardings=whole)

    def to_replicas(self, array: Tensor) -> jax.Array:
        """Every process has the whole of `array` [R, ...], and places its own replicas' rows."""
        return jax.make_array_from_callback(array.shape, self.by_replica, array.__getitem__)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        # Left alone, a GPU or TPU rounds the inputs of an fp32 product to fewer bits.
        precision = "highest" if self._step.dtype == jnp.float32 else None
        with memory_errors(), jax.set_mesh(self._step.mesh), jax.default_matmul_precision(precision):
            yield


def _choose(choose: Chooser, logits: jax.Array, draws: Draws) -> tuple[jax.Array, jax.Array]:
    return jax.vmap(partial(choose, xp=jnp, largest=lambda x, k: jax.lax.top_k(x, k)[0]))(logits, draws)


@contextlib.contextmanager
def memory_errors() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise MemoryError(str(error).splitlines()[0]) from error
