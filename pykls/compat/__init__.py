"""The drop-in for `llama_cpp.Llama`: an adapter that nothing below it knows."""
