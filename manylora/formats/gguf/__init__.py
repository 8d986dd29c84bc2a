"""LoRA adapters for llama.cpp. Only the writer needs the gguf package."""
