# Copy this file into your plugin's repository, and change BACKEND.
name: conformance

on: [push, pull_request]

permissions:
  contents: read

env:
  BACKEND: tutorial
  # A pip requirement. To test against a revision: "qbackends[conformance] @ git+URL@REVISION".
  QBACKENDS: qbackends[conformance]

jobs:
  conformance:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install torch --index-url https://download.pytorch.org/whl/cpu
      - run: pip install "$QBACKENDS" peft .
      - run: >
          qbackends conformance --backend "$BACKEND"
          --json reports/conformance.json
          --junit reports/conformance.xml
          --markdown "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: conformance
          path: reports/
