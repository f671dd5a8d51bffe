smoke:
- test_experts.py::test_lattice[*]
slow:
- test_sizes.py
