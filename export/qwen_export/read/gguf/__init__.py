"""llama.cpp's GGUF files, presented as the checkpoint that its converter made them from."""
