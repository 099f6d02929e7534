"""What `chat` and `serve` share: loading a model as suits the machine, and talking to it."""
