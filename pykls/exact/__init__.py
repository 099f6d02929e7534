"""Exact mode: the same bits, whatever the batch, threads, cache or processor."""
