# Crossings that catch the named faults which need a combination.
smoke:
- test_crossings.py::test_crossing[indexer_logits-004]
- test_crossings.py::test_crossing[paged_attention-036]
- test_crossings.py::test_crossing[paged_attention-148]
- test_crossings.py::test_crossing[paged_attention-259]
- test_crossings.py::test_crossing[add_rms_norm-030]
- test_crossings.py::test_crossing[latent_store-011]
- test_crossings.py::test_crossing[rope-015]
- test_crossings.py::test_crossing[top_k_top_p-026]
- test_crossings.py::test_crossing[sconv-044]
- test_crossings.py::test_crossing[sconv-107]
- test_crossings.py::test_crossing[topk-016]
