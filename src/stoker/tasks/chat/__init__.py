"""Fine-tuning of causal language models: LoRA, QLoRA, or all weights."""
