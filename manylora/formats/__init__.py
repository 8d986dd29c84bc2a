"""A module or package for each file format, which recognises it, reads it as lazy tensors, and may write it."""
