# Qualifies every card of each self-hosted runner, and compares it with the last good night.
# docs/nightly.md says how to set it up.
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

jobs:
  qualify:
    if: vars.GPU_TARGETS != ''
    strategy:
      fail-fast: false
      matrix:
        target: ${{ fromJSON(vars.GPU_TARGETS) }}
    runs-on: [self-hosted, "${{ matrix.target }}"]
    concurrency: nightly-${{ matrix.target }}
    timeout-minutes: 120
    defaults:
      run:
        shell: bash
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install beside the runner's torch and Triton
        run: python3 bootstrap.py --own-stack infercts --version
      - name: Fetch the baseline
        uses: actions/cache/restore@v4
        with:
          path: baseline
          key: baseline-${{ matrix.target }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: baseline-${{ matrix.target }}-
      - name: Qualify
        timeout-minutes: 100
        # exec, so that a cancellation reaches infercts, which then saves the result so far.
        run: |
          options=(--target "$TARGET" --each-device --out results)
          if [ -f waivers.yaml ]; then options+=(--waivers waivers.yaml); fi
          exec .venv/bin/infercts qualify "${options[@]}" -- --hypothesis-profile=nightly
      - name: Compare with the baseline
        if: ${{ !cancelled() && hashFiles('baseline/**/result.json') != '' }}
        continue-on-error: ${{ inputs.accept == true }}
        run: .venv/bin/infercts compare baseline results --markdown | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Make this run the baseline
        id: promote
        if: ${{ success() || (!cancelled() && inputs.accept) }}
        run: rm -rf baseline && cp -r results baseline
      - if: ${{ !cancelled() && steps.promote.outcome == 'success' }}
        uses: actions/cache/save@v4
        with:
          path: baseline
          key: baseline-${{ matrix.target }}-${{ github.run_id }}-${{ github.run_attempt }}
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: results-${{ matrix.target }}-${{ github.run_attempt }}
          path: results
