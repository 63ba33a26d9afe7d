"""What the JAX backend registers. Importing this imports no framework."""
