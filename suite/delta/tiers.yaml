smoke:
- test_rule.py::test_batch[prefill-then-verifies]
- test_rule.py::test_gates[extreme-decode]
- test_rule.py::test_query_returns_the_last_value_of_its_key[one-key-written-by-every-token]
- test_rule.py::test_serving[prefill-inputs-at-huge-offsets]
- test_convolution.py::test_batch[prefill-then-verifies]
slow:
- test_rule.py::test_batch[prefills-around-*]
- test_rule.py::test_serving
- test_rule.py::test_gates
- test_rule.py::test_inputs_that_are_views_of_one_row
- test_rule.py::test_heads
- test_rule.py::test_types
- test_rule.py::test_seeded
- test_rule.py::test_any_steps_match_the_oracle
- test_convolution.py::test_batch[prefills-around-*]
- test_convolution.py::test_serving[*-odd-strides]
- test_convolution.py::test_seeded
- test_convolution.py::test_any_steps_match_the_oracle
