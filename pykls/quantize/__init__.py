"""Gives a quantized GGUF power-of-two scales, a piece at a time."""
