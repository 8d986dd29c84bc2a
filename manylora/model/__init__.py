"""A model's shape: its spec, its family, its layout over the ranks, and the memory that each rank needs."""
