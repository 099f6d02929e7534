"""The wire formats, with a local model (`serve`) or another server (`proxy`) behind them."""
