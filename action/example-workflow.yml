name: Sandbox policy
on:
  push:
    branches: [main]
  pull_request:
    types: [opened, reopened, synchronize, labeled]
permissions:
  contents: read
  security-events: write
jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          # The base revision, and tb as a submodule.
          fetch-depth: 2
          submodules: true
      - run: make
      - id: tb
        uses: ./tools/tb
        with:
          command: ./app --self-test
      - if: ${{ !cancelled() && steps.tb.outcome != 'skipped' }}
        uses: github/codeql-action/upload-sarif@v3
        with:
          sarif_file: ${{ steps.tb.outputs.sarif }}
