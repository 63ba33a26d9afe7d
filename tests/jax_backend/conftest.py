import pytest

jax = pytest.importorskip("jax")


@pytest.fixture(autouse=True)
def quick_compiles():
    """These models are tiny, so nearly all of a test's time would go to optimising machine code."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
