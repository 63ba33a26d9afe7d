"""The trainer contract and the built-in trainers."""
