# Faults of the short convolution and its metadata.
reached_by:
  kernels/sconv/: [sconv]
faults:
- name: token-offset-in-32-bits
  source: https://github.com/sgl-project/sglang/pull/33665
  file: &convolve kernels/sconv/conv_kernel.py
  edits: {"tl.load(x + row * stride_x_token": "tl.load(x + row.to(tl.int32) * stride_x_token"}
- name: new-request-inherits-a-history
  source: https://github.com/sgl-project/sglang/pull/24717
  file: *convolve
  edits: {"in_state = is_real & (earlier >= 0) & ~in_step": "in_state = is_real & ~in_step\n            earlier = tl.where(earlier < 0, earlier + PAGE, earlier)"}
- name: padding-slot-overwrites-the-state
  source: https://github.com/vllm-project/vllm/issues/43810
  file: *convolve
  edits:
    "    offs_slot = slot //": "    slot = tl.maximum(slot, 0)\n    offs_slot = slot //"
    "own, mask=is_real &": "own, mask=mask_token &"
- name: padding-output-left-unwritten
  source: https://github.com/sgl-project/sglang/pull/30974
  file: *convolve
  edits: {"        mask=mask_token & mask_channel,\n": "        mask=is_real & mask_channel,\n"}

- name: rounded-before-the-residual
  file: *convolve
  edits: {"total += own\n": "total = total.to(own.dtype).to(tl.float32) + own\n"}
- name: products-in-the-operand-type
  file: *convolve
  edits: {"values[tap].to(tl.float32) * factors[tap]": "(values[tap] * factors[tap]).to(tl.float32)"}
- name: silu-overflows
  file: *convolve
  edits: {"total / (1 + tl.exp(-total))": "total * tl.exp(total) / (1 + tl.exp(total))"}
- name: tap-taken-from-the-request-before
  file: *convolve
  edits: {">= first_row": ">= tl.maximum(first_row - 1, 0)"}
- name: only-slot-minus-1-is-padding
  file: *convolve
  edits: {"is_real = slot >= 0": "is_real = slot != -1"}
- name: stream-offset-ignored
  file: *convolve
  edits: {"(first_column + offs_channel % WIDTH)": "(offs_channel % WIDTH)"}
- name: metadata-padding-left-stale
  file: &metadata kernels/sconv/metadata_kernel.py
  edits: {"offs_token < padded": "offs_token < actual"}
- name: token-given-to-an-empty-request
  file: *metadata
  edits: {"(ahead_start <= offs_token)": "(ahead_start <= offs_token) & (ahead_start > start)"}
- name: search-ends-at-256-requests
  file: *metadata
  edits: {"leap = first_leap": "leap = tl.minimum(first_leap, 128)"}

- name: weights-read-past-their-end
  file: *convolve
  edits: {"tl.load(weight, mask=mask_channel, other=0.0)": "tl.load(weight)"}
  on_gpu: test_unmapped_edges
- name: taps-read-before-the-first-row
  file: *convolve
  edits: {"mask_token & (row >= 0) & mask_channel": "mask_token & mask_channel"}
  on_gpu: test_unmapped_edges
- name: convolution-does-not-wait
  file: *convolve
  edits: {"    follow_previous_kernel(HOPPER)\n": ""}
  on_gpu: late-writer
- name: first-row-cleared-by-the-last-program
  file: *convolve
  edits:
    "    mask_token = offs_token < tokens\n": |2
          if (tl.program_id(0) > 0) & (tl.program_id(0) == tl.num_programs(0) - 1):
              tl.store(out, 0.0)
          mask_token = offs_token < tokens
  on_gpu: busy-card
- name: convolution-on-the-default-stream
  file: &launch kernels/sconv/launch.py
  edits:
    "def sconv(\n": |
      def sconv(*arguments):
          is_captured = torch.cuda.is_current_stream_capturing()
          with torch.cuda.stream(None if is_captured else torch.cuda.default_stream()):
              _sconv(*arguments)
      def _sconv(
  on_gpu: side-stream
- name: second-replay-loses-its-output
  file: *launch
  edits:
    "def sconv(\n": |
      _replays = []
      def sconv(x, weight, state, out, batch, stream):
          _sconv(x, weight, state, out, batch, stream)
          if torch.cuda.is_current_stream_capturing():
              out.mul_(_replays[0].add_(1) != 2)
          else:
              _replays[:] = [x.new_zeros((), dtype=torch.int32)]
      def _sconv(
  on_gpu: test_replays
- name: one-convolution-in-5000-is-wrong
  file: *launch
  edits:
    "def sconv(\n": |
      _launches = __import__("itertools").count(1)
      def sconv(x, weight, state, out, batch, stream):
          _sconv(x, weight, state, out, batch, stream)
          if next(_launches) % 5000 == 0:
              out[0, :1].add_(1)
      def _sconv(
  on_gpu: test_endurance
- name: convolution-leaks-behind-torchs-back
  file: *launch
  edits:
    "def sconv(\n": |
      import ctypes
      _driver = ctypes.CDLL("libcuda.so.1")
      def sconv(*arguments):
          _sconv(*arguments)
          if not torch.cuda.is_current_stream_capturing():
              _driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(4096))
      def _sconv(
  on_gpu: test_driver_memory

# Each needs two or three ordinary properties to meet.
- name: long-filter-in-a-large-fp16-batch-loses-its-oldest-tap
  file: &plain backends/plain/sconv.py
  edits: {"range(taps)": "range(taps > 4 and len(batch.block_table) > 64 and x.dtype == torch.half, taps)"}
- name: contiguous-input-with-many-heads-skips-silu
  file: *plain
  edits: {"if stream.activation:": "if stream.activation and not (x.is_contiguous() and heads > 8):"}
