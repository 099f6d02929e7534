"""Fitting a filter to a quantized model, and judging whether it helps."""
