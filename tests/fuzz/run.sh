#!/usr/bin/env bash
# Usage: tests/fuzz/run.sh [SECONDS]
# Fuzzes the checkpoint readers under AddressSanitizer and UBSan, for 60 seconds by default.
# The corpus grows from run to run in build/fuzz, where an input that fails is left too.
set -euo pipefail
cd "$(dirname "$0")/../.."

seconds=${1:-60}
if [[ ! $seconds =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: $0 [SECONDS]" >&2
  exit 2
fi

out=build/fuzz
mkdir -p $out/corpus $out/seeds
compiler=(${CXX_FUZZ:-clang++} -std=c++20 -O1 -gline-tables-only -Iinclude -Isrc
  -D_GLIBCXX_ASSERTIONS -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
objects=()
for source in tests/fuzz/checkpoint_fuzzer.cpp src/util/{descriptor,digest,text}.cpp \
  src/checkpoint/format/{element_type,file,folder,json,manifest,manifest_parser}.cpp \
  src/checkpoint/{format/{piece_index,safetensors,stripes},tools/inspect,reader}.cpp \
  src/layout/{layout,split}.cpp; do
  objects+=("$out/$(basename "$source" .cpp).o")
  $(command -v ccache) "${compiler[@]}" -c "$source" -o "${objects[-1]}"
done
"${compiler[@]}" "${objects[@]}" -o $out/checkpoint_fuzzer

for folder in tests/data/checkpoint-v*/*/; do
  seed=$out/seeds/${folder//\//-}
  cp "$folder/manifest.json" "$seed.whole"
  tail -n +2 "$folder/manifest.json" > "$seed.body"
  cp "$folder/save1-rank0.safetensors" "$seed.part"
done
printf '{"a@0":{"dtype":"U8","shape":[1,2],"data_offsets":[0,2]}}\0\1' > $out/seeds/header

exec $out/checkpoint_fuzzer $out/corpus $out/seeds -dict=tests/fuzz/checkpoint.dict \
  -max_total_time="$seconds" -max_len=16384 -timeout=10 -malloc_limit_mb=256 \
  -artifact_prefix=$out/ -print_final_stats=1
