#!/usr/bin/env bash
# Usage: install-editable.sh PYTHON [EXTRA]
# Installs this checkout into PYTHON's environment, and recompiles only what has changed.
set -euo pipefail

python=$1
extra=${2:+[$2]}
cd "$(dirname "$0")/.."

install() { "$python" -m pip install --quiet --disable-pip-version-check "$@"; }

echo "Installing shardwise$extra. The first time, this downloads PyTorch and compiles for minutes."
# An isolated build would get its tools at new paths every time, and so start from nothing.
sed -n 's/^requires = \[\(.*\)\]$/\1/p' pyproject.toml | grep -o '"[^"]*"' | tr -d '"' |
  install --requirement /dev/stdin
SKBUILD_BUILD_DIR=${SKBUILD_BUILD_DIR:-build/python} install --no-build-isolation --editable ".$extra"
