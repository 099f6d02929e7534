"""The guard in front of another server. It imports no llama.cpp."""
