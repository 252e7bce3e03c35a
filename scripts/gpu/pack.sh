#!/usr/bin/env bash
# Usage: pack.sh PYTHON VERSION
# Packs this checkout, with all that a PyTorch GPU image may lack, for a machine that has no
# network and runs Python VERSION. PYTHON is an interpreter here that has pip.
set -euo pipefail

python=$1
version=$2
cd "$(dirname "$0")/../.."

name=shardwise-gpu
archive=dist/$name.tar.gz
most_bytes=50000000

scratch=$(mktemp --directory)
trap 'rm -rf "$scratch"' EXIT
bundled=$scratch/$name/bundled
mkdir -p "$bundled" "$scratch/lists/partial" dist

git ls-files -z --cached --others --exclude-standard |
  tar --create --null --files-from - --ignore-failed-read | tar --extract -C "$scratch/$name"
git describe --always --dirty >"$bundled/commit"
echo "$version $(uname -m)" >"$bundled/python"

# As source, since a library compiled here may need a newer system than the one there.
echo "Fetching the sources of Highway, xxHash, nlohmann/json and GoogleTest"
apt-cache madison libhwy-dev libxxhash-dev nlohmann-json3-dev googletest |
  awk -F ' *[|] *' '{ split($3, from, "[ /]"); sub(/ .*/, "", $3); n = length(from)
                      print "deb-src", $3, from[n - 3], from[n - 2] }' | sort -u >"$scratch/sources.list"
# With lists of its own, apt needs no root and leaves the system's alone.
apt=(apt-get -qq -o Dir::Etc::SourceList="$scratch/sources.list" -o Dir::Etc::SourceParts=/dev/null
  -o Dir::State::Lists="$scratch/lists" -o Dir::Cache="$scratch" -o APT::Sandbox::User="$(id -un)")
"${apt[@]}" update
(cd "$scratch" && "${apt[@]}" source --download-only highway xxhash nlohmann-json3 googletest)

# Usage: unpack PACKAGE [PATTERN...]
unpack() {
  mkdir "$bundled/$1"
  tar --extract --file "$scratch/$1"_*.orig.tar.?z -C "$bundled/$1" --strip-components 1 \
    --wildcards --no-wildcards-match-slash "${@:2}"
}
unpack highway --exclude '*/g3doc'
unpack xxhash '*/xxhash.h' '*/LICENSE'
unpack nlohmann-json3 '*/include' '*/LICENSE.MIT'
unpack googletest

# They are installed here, since the Python there may have no pip, or be read-only.
echo "Fetching packages for Python $version"
platforms=()
for tag in manylinux2014 manylinux_2_{17,27,28}; do platforms+=(--platform "${tag}_$(uname -m)"); done
packages=$bundled/packages
"$python" -m pip install --quiet --disable-pip-version-check --no-warn-conflicts --no-compile \
  --root-user-action ignore --target "$packages" --python-version "$version" "${platforms[@]}" \
  --only-binary :all: --requirement scripts/gpu/requirements.txt
# Only the two programs are kept. The other entries of bin are scripts that name this Python.
mkdir "$bundled/bin"
mv "$packages/bin/ninja" "$bundled/bin"
ln -s ../packages/cmake/data/bin/cmake "$bundled/bin"
rm -r "$packages/bin"
find "$packages/cmake/data/bin" -type f ! -name cmake -delete

tar --create --gzip --owner 0 --group 0 --file "$scratch/archive" -C "$scratch" "$name"
bytes=$(stat --format %s "$scratch/archive")
if ((bytes > most_bytes)); then
  echo "The bundle has $bytes bytes, more than $most_bytes. Does git see large files?" >&2
  exit 1
fi
mv "$scratch/archive" "$archive"
cat <<END
Wrote $archive, $((bytes / 1000000)) MB. On the machine with the GPU:

  tar -xf $name.tar.gz
  python3 $name/scripts/gpu/check.py test --out reports
  python3 $name/scripts/gpu/check.py bench --out reports
END
