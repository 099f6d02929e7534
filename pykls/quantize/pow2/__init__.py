"""Scales that are powers of two, for `pykls requantize` and `--pow2`."""
