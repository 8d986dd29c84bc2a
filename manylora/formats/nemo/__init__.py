"""NeMo's models and LoRA adapters, which are read but not written."""
