"""How each API spells requests, streams and whole answers. Nothing here does I/O."""
