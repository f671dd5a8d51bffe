smoke:
- test_experts.py::test_lattice[*]
- test_experts.py::test_glu[clamped-glu-16-bit]
- test_experts.py::test_biases[selector-nvfp4]
- test_experts.py::test_nan_stays_in_its_own_rows[*-mxfp4]
- test_routing.py::test_pattern[wide-*]
- test_routing.py::test_pattern[vanishing-sigmoid]
- test_routing.py::test_pattern[one-nan-sigmoid]
- test_routing.py::test_bias_chooses_and_does_not_weigh[v3.2-*]
slow:
- test_sizes.py
- test_experts.py::test_condition_with_every_operand
- test_experts.py::test_range
- test_experts.py::test_sums_are_kept_in_fp32
- test_experts.py::test_nan_stays_in_its_own_rows
- test_experts.py::test_glu
