"""Cross-entropy, from logits or from a language model's head."""
