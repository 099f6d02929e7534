"""Finds runaways and chooses remedies. It reads and answers in text, and knows no llama.cpp."""
