"""Many replies at once: which tokens run together, where they are cached, and how the next is chosen."""
