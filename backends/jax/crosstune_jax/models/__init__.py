"""One transformer in Flax NNX, and the short descriptions that make it each family."""
