"""LoRA adapters as TensorRT-LLM's runtime tensors."""
