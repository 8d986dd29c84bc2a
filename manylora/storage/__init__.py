"""Bytes: files, archives, and tensors that are read only when a rank asks for its slice."""
