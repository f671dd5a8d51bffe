"""Launches small generated models in llama-server, on the card under test."""
