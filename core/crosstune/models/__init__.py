"""A model described without a framework: its config, stored weights, new weights and adapter."""
