"""Adds `crosstune convert`, and the transforms that converted configs name. It has no public Python names."""
