"""llama.cpp: its model, context, vocabulary and samplers."""
