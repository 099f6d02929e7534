"""Rounds each matrix against what its layer should put out, going through the model in order."""
