# Copy this file into your plugin's repository, and set BACKEND and QBACKENDS_REPOSITORY.
name: conformance

on: [push, pull_request]

permissions:
  contents: read

env:
  BACKEND: tutorial
  # The git URL of qbackends, with @REVISION after it to pin one. qbackends is not published, so a
  # package that pip finds by that name is someone else's.
  QBACKENDS_REPOSITORY: ""

jobs:
  conformance:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - name: Install qbackends and the plugin
        run: |
          if [ -z "$QBACKENDS_REPOSITORY" ]; then
            echo "::error::Set QBACKENDS_REPOSITORY in this workflow to the git URL of qbackends."
            exit 1
          fi
          pip install torch==2.13.0 "qbackends[conformance] @ git+$QBACKENDS_REPOSITORY" peft .
      - run: >
          qbackends conformance --backend "$BACKEND"
          --json reports/conformance.json
          --junit reports/conformance.xml
          --markdown "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v7
        with:
          name: conformance
          path: reports/
