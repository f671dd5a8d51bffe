"""llama.cpp's logs: reading them, keeping them as fixtures, and holding estimates to them."""
