"""From logits to a token: the KLS filter and the sampler chain."""
