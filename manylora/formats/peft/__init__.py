"""LoRA and DoRA adapters as Hugging Face's PEFT saves them."""
