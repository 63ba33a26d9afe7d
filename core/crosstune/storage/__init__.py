"""What a run writes: its folder, its model and its checkpoints."""
