# Models that can be planned before they are downloaded. Each file's header is stored beside this.
# Only Flash Next's tensors add up to a published file's, to the byte. The others have the
# model's shapes and the usual mix of types for their quant, so plan the real file once you have it.
format: 1
models:
- id: qwen3.8-flash-next
  exact: true
  compute_rate: 46
  variants:
  - quant: UD-IQ4_XS
    file: Qwen3.8-Flash-Next-UD-IQ4_XS-00001-of-00003.gguf
    header: qwen3.8-flash-next
  head: {quant: Q8_0, file: qwen3.8-flash-next-mtp.gguf, header: qwen3.8-flash-next-mtp}
  # As logged by b11370 for the BF16 projector, and published by the hermes-agent project.
  projector: {file: qwen3.8-flash-next-mmproj-BF16.gguf, weights_mib: 865.5, compute_mib: 248.1}
- id: qwen3.8-27b
  variants: [{quant: Q4_K_M, file: qwen3.8-27b-Q4_K_M.gguf, header: qwen3.8-27b}]
- id: qwen3.6-35b-a3b
  variants: [{quant: Q4_K_M, file: qwen3.6-35b-a3b-Q4_K_M.gguf, header: qwen3.6-35b-a3b}]
- id: glm-4.7-flash
  variants: [{quant: Q4_K_M, file: glm-4.7-flash-Q4_K_M.gguf, header: glm-4.7-flash}]
- id: gpt-oss-20b
  variants: [{quant: MXFP4, file: gpt-oss-20b-MXFP4.gguf, header: gpt-oss-20b}]
- id: nemotron-3-nano-30b-a3b
  variants:
  - {quant: Q4_K_M, file: nemotron-3-nano-30b-a3b-Q4_K_M.gguf, header: nemotron-3-nano-30b-a3b}
- id: gemma-3-27b
  variants: [{quant: Q4_K_M, file: gemma-3-27b-Q4_K_M.gguf, header: gemma-3-27b}]
