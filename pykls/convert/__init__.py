"""From a model's name, or from safetensors, to a GGUF."""
