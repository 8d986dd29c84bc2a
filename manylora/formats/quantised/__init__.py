"""Quantised checkpoints as they are published. Each method has a module, and `choice.py` has the table of them."""
