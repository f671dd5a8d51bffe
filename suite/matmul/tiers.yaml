smoke:
- test_product.py::test_every_code_and_scale[nvfp4]
- test_product.py::test_accumulator_is_wide[fp8-row]
- test_quantize.py::test_kinds_of_block[bfloat16-mxfp4]
- test_product.py::test_accumulator_is_wide[nvfp4]
- test_quantize.py::test_kinds_of_block[float16-nvfp4]
- test_quantize.py::test_sizes[nvfp4]
- test_sizes.py::test_real_layers[deepseek-mlp-mxfp4]
slow:
- test_product.py
- test_quantize.py
- test_sizes.py
