name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          # .ci/run installs from a git URL, which needs the history.
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          # The last one becomes python3.
          python-version: |
            3.15
            3.14
            3.11
          allow-prereleases: true
      - name: Make room for the frameworks
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      # As root, so that the tests can make network namespaces.
      - run: sudo env "PATH=$PATH" .ci/run
