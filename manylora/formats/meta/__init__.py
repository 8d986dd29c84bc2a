"""LLaMA models as Meta published them."""
