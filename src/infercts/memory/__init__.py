"""llama.cpp's memory."""
