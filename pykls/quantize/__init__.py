"""Makes quantized files: with compensated rounding, for a size, or with power-of-two scales."""
