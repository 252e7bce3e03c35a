# Tests a tag, builds its wheels and its sdist, and installs each as a user would. It publishes nothing.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: make test-full test-cross

  build:
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        python: ["3.10", "3.11", "3.12"]
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag is the package's version
        if: github.ref_type == 'tag'
        run: grep --line-regexp --fixed-strings "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
      - uses: mamba-org/setup-micromamba@v2
      - run: make wheel ARGS='--python ${{ matrix.python }}'
        shell: bash -el {0}
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.python }}
          path: dist

  test-wheel:
    needs: build
    runs-on: ubuntu-24.04
    # This image has no compiler, and none of the libraries that the build used.
    container: python:${{ matrix.python }}-slim
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", wheel: "3.10", torch: "torch==2.8.*" }
          - { python: "3.11", wheel: "3.11", torch: torch }
          - { python: "3.12", wheel: "3.12", torch: "torch==2.8.*" }
          - { python: "3.13", wheel: "3.12", torch: torch }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: dist-${{ matrix.wheel }}
          path: dist
      - run: scripts/test-install.sh python '${{ matrix.torch }}' dist/*.whl

  test-sdist:
    needs: build
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: dist-3.12
          path: dist
      - run: scripts/test-install.sh python3 torch dist/*.tar.gz
