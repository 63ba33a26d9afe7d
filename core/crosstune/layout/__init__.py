"""How a step is laid out for the model. Layout changes speed and memory, never the result."""
