"""Receipts: issuing them, and checking that the model alone wrote their answers."""
