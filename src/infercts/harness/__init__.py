"""The pytest plugin, and everything that stands between a case and a backend."""
