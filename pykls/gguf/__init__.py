"""Reading and rewriting GGUF files, and what pykls stores in them."""
