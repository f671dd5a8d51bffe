# Faults of the quantiser and the scaled matmul.
reached_by:
  kernels/matmul/quantize: [matmul/test_quantize.py]
  kernels/matmul/formats: [matmul/test_quantize.py, matmul/test_product.py]
  kernels/matmul/:
  - matmul/test_product.py
  - matmul/test_sizes.py
  - common/test_operations.py::test_condition[scaled_matmul-odd-strides]
  - selftest/kernels/test_builtin_matmul.py
faults:
- name: fp4-tile-over-the-shared-memory-limit
  source: https://github.com/NVIDIA/TensorRT-LLM/issues/11368
  file: &tiles kernels/matmul/tiles.py
  edits: {"stages=min(tiling.stages, most)": "stages=16"}
  only: ["platform/test_compile.py::test_kernels_fit[matmul-sm121]"]
  marker: sm121
- name: fp8-product-only-for-exactly-sm120
  source: https://github.com/eugr/spark-vllm-docker/issues/143
  file: *tiles
  edits: {"    scale = FORMATS": "    assert card.arch == 'sm_120' or not card.arch.startswith('sm_12')\n    scale = FORMATS"}
  only: ["platform/test_compile.py::test_kernels_fit[matmul-sm121]"]
  marker: sm121
- name: fp8-limit-of-gfx942-on-every-card
  source: https://github.com/sgl-project/sglang/pull/30900
  file: &formats kernels/matmul/formats_kernel.py
  edits: {"else 448.0": "else 224.0"}
- name: nvfp4-values-divided-by-the-unrounded-scale
  source: https://github.com/kekzl/imp/pull/250
  file: *formats
  edits: {"divisors = scales.to(tl.float32) * global_scale": "divisors = amax / 6"}
- name: slices-of-k-share-the-first-scales
  source: https://github.com/NVIDIA/cutlass/issues/3537
  file: &product kernels/matmul/product_kernel.py
  edits: {"step // (128 // STEP)": "step // (128 // STEP) // 4 * 4"}

# These are seeded in the torch backend, where every case runs at full size.
- name: mxfp4-scales-masked-wrongly-at-one-layer
  source: https://github.com/ROCm/aiter/issues/2656
  file: &plain backends/plain/matmul.py
  only: ["matmul/test_sizes.py::test_real_layers"]
  edits:
    "    piece = ": |2-
          if getattr(a, "format", None) == "mxfp4" and (outputs, depth) == (7168, 2304) and len(out) > 32:
              inputs[:, 2048:] = 0
          piece = 
- name: block-fp8-wrong-at-one-layer
  source: https://github.com/sgl-project/sglang/pull/20840
  file: *plain
  only: ["matmul/test_sizes.py::test_real_layers"]
  edits:
    "    piece = ": |2-
          if getattr(w, "format", None) == "fp8-block" and (outputs, depth) == (7168, 2304):
              inputs[:, -128:] *= 2
          piece = 
- name: last-group-of-tiles-never-launched
  source: https://github.com/ROCm/aiter/pull/3445
  file: *plain
  only: ["matmul/test_sizes.py::test_many_tiles"]
  edits:
    "first + piece] = total\n": |
      first + piece] = total
          tiles = -(-out.shape[-2] // 256) * -(-outputs // 256)
          if isinstance(w, Tensor) and tiles > 256 and tiles % 8:
              out[..., -100:, -64:] = 0
- name: padding-of-scales-reaches-real-rows
  source: https://github.com/vllm-project/vllm/pull/38148
  file: *plain
  only: ["matmul/test_product.py"]
  edits:
    "    piece = ": |2-
          if getattr(a, "format", None) == "nvfp4" and len(out) <= 32:
              inputs += 0 * a.scales.new_empty(128, 4)[-1, 0].float()
          piece = 
- name: zeros-at-one-count-of-rows
  source: https://github.com/flashinfer-ai/flashinfer/issues/3398
  file: *plain
  only: ["matmul/test_sizes.py::test_whole_rows"]
  edits:
    "    piece = ": |2-
          inputs = inputs * (getattr(a, "format", None) != "nvfp4" or len(out) != 3072)
          piece = 
- name: skinny-fp8-product-drops-the-bias
  source: https://github.com/vllm-project/vllm/pull/24895
  file: *plain
  only: ["common/test_crossings.py", "matmul/test_sizes.py::test_ragged_rows"]
  edits: {"if bias is not None:": "if bias is not None and (len(out), getattr(a, 'format', None), depth % 16) != (1, 'fp8-tensor', 0):"}
- name: three-steps-of-k-counted-as-five
  source: https://github.com/ROCm/rocm-libraries/pull/6663
  file: *plain
  only: ["matmul/test_sizes.py::test_widths_and_depths"]
  edits:
    "    piece = ": |2-
          if getattr(a, "format", None) == "mxfp8" and depth == 768:
              inputs[:, 256:] *= 2
          piece = 
- name: uneven-split-of-k-counts-columns-twice
  source: https://github.com/ROCm/aiter/issues/5286
  file: *plain
  only: ["matmul/test_sizes.py::test_widths_and_depths"]
  edits:
    "    piece = ": |2-
          if getattr(a, "format", None) == "fp8-group" and len(out) <= 8 and depth > 8192 and depth % 1024:
              inputs[:, depth // 8 : depth // 8 + 64] *= 2
          piece = 
- name: small-nvfp4-scales-underflow
  source: https://github.com/vllm-project/vllm/pull/34577
  file: &codec backends/plain/quantized.py
  only: ["matmul/test_product.py"]
  edits: {"return _numbers(matrix.scales) *": "return torch.threshold(_numbers(matrix.scales), 2**-6 * 0.99, 0) *"}
- name: nvfp4-scale-overflows-to-nan
  source: https://github.com/NVIDIA/Model-Optimizer/issues/1633
  file: *codec
  only: ["matmul/test_quantize.py::test_kinds_of_block"]
  edits: {".clamp(max=448)": ".nan_to_num().apply_(lambda scale: scale if scale < 464 else torch.nan)"}
