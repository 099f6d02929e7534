"""Model files: reading, finding and converting them."""
