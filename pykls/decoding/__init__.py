"""The guarded decoding loop, and all that it drives."""
