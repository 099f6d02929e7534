"""Chooses each tensor's type, so that a file of a given size stays closest to its source."""
