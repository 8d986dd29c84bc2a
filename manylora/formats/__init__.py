"""File formats: a module or package for each, which recognises it, reads it and, for some, writes it.

A reader turns files into lazy tensors under our own names. It applies every tensor that it finds, or refuses by name.
"""
