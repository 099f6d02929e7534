"""Measuring a model on text: perplexity, and distance to a reference."""
