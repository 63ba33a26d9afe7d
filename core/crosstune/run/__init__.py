"""The one training loop, and the hooks around it."""
