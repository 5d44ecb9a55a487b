name: CI
on: [push, pull_request]

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with: { path: main }
      # The corpus is not part of this repository, and `.ci/run` fails without it.
      - uses: actions/checkout@v4
        if: vars.SHARED_REPOSITORY
        with: { repository: "${{ vars.SHARED_REPOSITORY }}", path: shared }
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.12
            3.11
      - run: bash main/.ci/run
