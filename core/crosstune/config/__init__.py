"""Flat, typed settings: how they are declared, checked, read and written."""
