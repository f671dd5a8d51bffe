smoke:
- test_stores.py::test_latent_format
slow:
- test_serving.py
