smoke:
- test_stores.py::test_latent_format
- test_rope.py::test_columns[0-42-*]
- test_rope.py::test_late_positions[130922]
- test_norms.py::test_width[7168]
- test_sampling.py::test_p_of_zero_keeps_one
- test_sampling.py::test_best_logits_in_one_lane[top-k]
- test_sampling.py::test_ties_across_tiles
slow:
- test_serving.py
