"""The quality of answers and files."""
