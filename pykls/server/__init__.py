"""OpenAI's API, with the routes and request fields of llama-cpp-python's server."""
