"""What the PyTorch backend registers. Importing this imports no framework."""
