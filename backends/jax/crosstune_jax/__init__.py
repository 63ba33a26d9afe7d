"""The JAX backend: Flax NNX models that read Hugging Face safetensors."""
