"""Fine-tuning of Whisper."""
