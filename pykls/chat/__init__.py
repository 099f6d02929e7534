"""Chat templates and conversations, for `chat` and `serve`."""
