smoke:
- test_drawn.py::test_ragged_batch_under_the_backends_own_split[7]
- test_drawn.py::test_ragged_batch_under_the_backends_own_split[13]
- test_drawn.py::test_ragged_batch_under_the_backends_own_split[10]
- test_features.py::test_scoring[sinks-16-segments]
- test_features.py::test_head_size[72]
- test_features.py::test_targets_fp8_format[cdna4]
- test_long_contexts.py::test_all_64_segments_hold_keys
- test_numerics.py::test_masked_keys_lose_to_any_score[float16-16-segments]
- test_numerics.py::test_result_is_rounded_once[float16-16-segments]
- test_numerics.py::test_whole_range_of_the_type[bfloat16-one-pass]
- test_numerics.py::test_saturated_softcap[float16-one-pass]
- test_segment_policy.py
- test_serving.py::test_rows_at_huge_offsets[q-split]
- test_serving.py::test_page_numbers_past_16_bits
slow:
- test_drawn.py::test_seeded
- test_drawn.py::test_any_step_matches_the_oracle
- test_features.py::test_batch[*-64-segments]
- test_features.py::test_scoring[*-64-segments]
