"""A rank's slices of the resident adapters, and the pointer tables that lead to them."""
