"""`pykls serve`: answers from a model in this process."""
