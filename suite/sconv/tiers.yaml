smoke:
- test_convolution.py::test_whole_range_of_the_type[bare-float16]
- test_convolution.py::test_heads_and_width[8-512]
- test_generation.py::test_seeded[0]
- test_metadata.py::test_metadata[500x1]
- test_metadata.py::test_metadata[empty-requests]
