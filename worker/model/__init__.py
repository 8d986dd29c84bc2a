"""The model's forward pass on one rank, with its weights and inputs. Start reading at decoder.py."""
