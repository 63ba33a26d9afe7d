"""The PyTorch backend: any transformers model, unpatched, on flat batches."""
