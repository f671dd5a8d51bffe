# Qualifies each target in shards on self-hosted runners, merges the shards, and compares the result
# with the last good night. docs/nightly.md says how to set it up.
name: Nightly on GPUs

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: Make this run the baseline, even if it is a regression
        type: boolean
        default: false

permissions:
  contents: read

concurrency: nightly

defaults:
  run:
    shell: bash

jobs:
  shard:
    if: vars.GPU_TARGETS != ''
    strategy:
      fail-fast: false
      matrix:
        target: ${{ fromJSON(vars.GPU_TARGETS) }}
        shard: ${{ fromJSON(vars.GPU_SHARDS || '["1/2", "2/2"]') }}
    runs-on: [self-hosted, "${{ matrix.target }}"]
    timeout-minutes: 120
    env:
      TARGET: ${{ matrix.target }}
      SHARD: ${{ matrix.shard }}
      NAME: ${{ matrix.target }}-job-${{ strategy.job-index }}
      TRITON_CACHE_DIR: ${{ github.workspace }}/.cache/triton
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install beside the runner's torch and Triton
        run: python3 bootstrap.py --own-stack infercts --version
      - name: Fetch Triton's cache
        uses: actions/cache/restore@v4
        with:
          path: .cache/triton
          key: triton-${{ env.NAME }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: triton-${{ env.NAME }}-
      - name: Drop kernels that were built over a month ago
        run: |
          mkdir -p "$TRITON_CACHE_DIR"
          find "$TRITON_CACHE_DIR" -mindepth 1 -maxdepth 1 -mtime +30 -exec rm -rf {} +
      - name: Fetch what an earlier attempt finished
        if: github.run_attempt > 1
        uses: actions/cache/restore@v4
        with:
          path: results
          key: shard-${{ env.NAME }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: shard-${{ env.NAME }}-${{ github.run_id }}-
      - name: Qualify
        timeout-minutes: 100
        # exec, so that a cancellation reaches infercts, which then saves the result so far.
        run: |
          options=(--target "$TARGET" --shard "$SHARD" --resume --out results --reproducers results/reproducers)
          if [ -f waivers.yaml ]; then options+=(--waivers waivers.yaml); fi
          if [ -f cases.yaml ]; then options+=(--cases cases.yaml); fi
          exec .venv/bin/infercts qualify "${options[@]}" -- --hypothesis-profile=nightly
      - name: Keep the result for another attempt
        if: failure() || cancelled()
        uses: actions/cache/save@v4
        with:
          path: results
          key: shard-${{ env.NAME }}-${{ github.run_id }}-${{ github.run_attempt }}
      - name: Keep Triton's cache
        if: always()
        uses: actions/cache/save@v4
        with:
          path: .cache/triton
          key: triton-${{ env.NAME }}-${{ github.run_id }}-${{ github.run_attempt }}
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: shard-${{ env.NAME }}
          path: results
          overwrite: true

  verdict:
    needs: shard
    # Also after a shard has failed or was lost, since the merge then says which.
    if: ${{ !cancelled() && vars.GPU_TARGETS != '' }}
    strategy:
      fail-fast: false
      matrix:
        target: ${{ fromJSON(vars.GPU_TARGETS) }}
    runs-on: ubuntu-latest
    timeout-minutes: 20
    env:
      KEY: ${{ matrix.target }}-${{ github.run_id }}-${{ github.run_attempt }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Install, without torch
        run: pip install .
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-${{ matrix.target }}-job-*
          path: shards
      - name: Fetch the baseline and the earlier nights
        uses: actions/cache/restore@v4
        with:
          path: kept
          key: kept-${{ env.KEY }}
          restore-keys: kept-${{ matrix.target }}-
      - name: Merge
        run: infercts merge shards --out results
      - name: Compare with the baseline
        if: ${{ !cancelled() && hashFiles('results/result.json') != '' && hashFiles('kept/baseline/result.json') != '' }}
        continue-on-error: ${{ inputs.accept == true }}
        run: infercts compare kept/baseline results --markdown | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Make this run the baseline
        if: ${{ (success() || (!cancelled() && inputs.accept)) && hashFiles('results/result.json') != '' }}
        run: mkdir -p kept && rm -rf kept/baseline && cp -r results kept/baseline
      - name: Add it to the history
        id: history
        if: ${{ !cancelled() && hashFiles('results/result.json') != '' }}
        run: |
          mkdir -p "kept/nights/$GITHUB_RUN_ID"
          cp results/result.json "kept/nights/$GITHUB_RUN_ID/"
          find kept/nights -mindepth 1 -maxdepth 1 -mtime +365 -exec rm -rf {} +
          infercts history kept/nights --out results/history.html
      - if: ${{ !cancelled() && steps.history.outcome != 'skipped' }}
        uses: actions/cache/save@v4
        with:
          path: kept
          key: kept-${{ env.KEY }}
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: results-${{ matrix.target }}-${{ github.run_attempt }}
          path: results
