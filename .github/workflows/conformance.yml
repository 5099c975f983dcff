name: conformance

on: [push, pull_request]

permissions:
  contents: read

jobs:
  conformance:
    name: ${{ matrix.backend }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        backend: [reference, cpu, bitsandbytes, aten, triton, tutorial]
    env:
      TRITON_INTERPRET: ${{ matrix.backend == 'triton' && '1' || '0' }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: pip install torch==2.13.0 ".[all]" peft
      - if: matrix.backend == 'tutorial'
        run: pip install ./examples/qbackends-tutorial
      - run: >
          qbackends conformance --backend ${{ matrix.backend }}
          --json reports/conformance.json
          --junit reports/conformance.xml
          --markdown "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v7
        with:
          name: conformance-${{ matrix.backend }}
          path: reports/
