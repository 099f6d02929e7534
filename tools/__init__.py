"""Benchmarks, studies and set-up. Run one as `python -m tools.bench.all`."""
