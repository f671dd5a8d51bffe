# Faults of the latent family. One with a source is modelled on that report, and not copied from it.
reached_by:
  kernels/latent/: [latent, selftest/kernels/test_builtin_latent.py]
planners: [kernels/latent/plan.py]
faults:
- name: entries-past-the-count-are-attended-to
  source: https://github.com/flashinfer-ai/flashinfer/issues/5095
  file: &sparse kernels/latent/sparse_kernel.py
  edits: {"listed < tl.where(in_a, a_length, b_length)": "listed < tl.where(in_a, a_k, b_k)"}
