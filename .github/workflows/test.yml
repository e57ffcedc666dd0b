name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: make ${{ matrix.targets }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        targets: [lint test, test-gpu-host, test-images]
    env:
      ENGINE: docker
      TARGETS: ${{ matrix.targets }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Free disk space for the images
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Install PyTorch's CPU build, which is 4 GB smaller
        run: |
          make venv .tools/bin/uv
          .tools/bin/uv pip install --python .venv --constraint constraints.txt --torch-backend cpu torch
      - run: xargs make <<< "$TARGETS"
