#!/usr/bin/env bash
# Usage: test-install.sh PYTHON TORCH PACKAGE
# Installs PACKAGE, which is a wheel, an sdist or a git URL, into a new environment that has only
# TORCH, and runs the demo there.
set -euo pipefail

if (($# != 3)); then
  echo "usage: $0 PYTHON TORCH PACKAGE, with one package" >&2
  exit 2
fi
python=$1
torch=$2
package=$3
[[ ! -e $package ]] || package=$(realpath "$package")

scratch=$(mktemp --directory)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch" # Away from the clone, so that nothing is found in it.
unset PYTHONPATH

install() { venv/bin/python -m pip install --quiet --disable-pip-version-check "$@"; }

"$python" -m venv venv
install "$torch"
SECONDS=0
install "$torch" "$package"
echo "Installed in $SECONDS s"

# No compiler is on this PATH.
PATH=$scratch/venv/bin shardwise doctor
PATH=$scratch/venv/bin shardwise demo --steps 50
