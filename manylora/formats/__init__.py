"""Readers. Each turns files into lazy tensors under our own names, and accounts for every tensor that it finds."""
