"""Decodes several answers at once, each with its own sampler, filter and guard."""
