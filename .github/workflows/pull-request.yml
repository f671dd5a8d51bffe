# On hosted CPUs alone: a stranger's code must never reach a self-hosted runner.
name: Pull request

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: checks-${{ github.ref }}
  cancel-in-progress: true

jobs:
  smoke:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Install
        run: pip install '.[torch,triton]'
      - name: The smoke tier, under Triton's interpreter
        run: infercts check --out results --reproducers results/reproducers
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: smoke-${{ github.run_attempt }}
          path: results

  checks:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {python: "3.10", triton: "triton==3.6.0"}
          - {python: "3.13", triton: "triton"}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install
        env:
          TRITON: ${{ matrix.triton }}
        # Triton apart from torch, which would otherwise choose its version.
        run: |
          pip install -e '.[tools,torch]'
          pip install --upgrade "$TRITON"
      - name: Lint and types
        run: |
          ruff check .
          ruff format --check .
          lint-imports
          mypy
      - name: Cases and self-tests
        run: pytest -n auto
