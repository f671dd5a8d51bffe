# Faults of the llama.cpp estimator, the log reader and the planners.
reached_by:
  memory/: [memory]
faults:
- name: indexer-priced-as-logits-alone
  file: memory/graph/network.py
  edits: {'is_indexed = _has_streams(step) and "indexer.k_proj" in step.weights': "is_indexed = False"}
- name: window-not-multiplied-by-slots
  file: &context memory/context.py
  edits: {"shape.window * (launch.slots // streams) + microbatch": "shape.window + microbatch"}
- name: recurrent-snapshots-left-out
  file: *context
  edits: {"elements * context.slots * context.snapshots": "elements * context.slots"}
- name: draft-inherits-the-cache-type
  file: memory/estimate.py
  edits: {"cache_k=launch.draft_cache_k": "cache_k=launch.cache_k"}
- name: scratch-of-scores-left-out
  file: memory/overhead.py
  edits: {"size += 2 * heads * context.microbatch * context.cells": "size += 0"}

- name: repeated-reservation-counted-twice
  file: memory/logs/loading.py
  edits: {'replaces=kind in ("compute", "output")': "replaces=False"}
- name: dry-run-taken-for-a-load
  file: memory/logs/model_lines.py
  edits: {'("vocab_only", "no_alloc")': '("vocab_only",)'}

- name: unified-memory-counted-as-two-pools
  file: &search memory/planning/search.py
  edits: {"price.device_price + (price.host_price if self.unified else 0)": "price.device_price"}
- name: spill-ignores-the-hosts-ram
  file: *search
  edits: {"min(self.host, self.host_if_spilled) if spilled else self.host": "self.host"}
- name: prefill-taken-without-its-price
  file: memory/planning/profile.py
  edits: {"*profile.inherited, *flags_of(profile,": "*profile.inherited, *flags_of(replace(profile, prefill=False),"}
- name: checkpoints-counted-for-one-slot
  file: memory/growth.py
  edits: {"self.checkpoint * self.per_slot * self.slots": "self.checkpoint * self.per_slot"}
- name: fit-ignores-its-target
  file: memory/fit.py
  edits: {"[size - target for size, target": "[size for size, target"}
- name: each-card-given-the-room-of-all
  file: *search
  edits: {"card.usable - price.price_on(card.device)": "self.device - price.price_on(card.device)"}
