#!/usr/bin/env bash
# Builds the kernel tests for the other architecture, Arm or x86-64, and runs them under qemu.
set -euo pipefail
cd "$(dirname "$0")/../.."

case $(uname -m) in
  x86_64) cpu=aarch64 debian=arm64 ;;
  *) cpu=x86_64 debian=amd64 ;;
esac
triplet=$cpu-linux-gnu
scripts/require-packages.sh "g++-${triplet/_/-}" qemu-user googletest libxxhash-dev

build=$PWD/build/$cpu
libraries=$build/root/usr/lib/$triplet
# With package lists of its own, so that the system need not know of the other architecture.
if [[ ! -e $libraries/libhwy.so ]]; then
  mkdir -p "$build/lists/partial"
  apt=(apt-get -qq -o "APT::Architectures=$debian" -o "APT::Architecture=$debian"
    -o "Dir::State::Lists=$build/lists" -o "Dir::Cache=$build/cache" -o APT::Sandbox::User=root)
  "${apt[@]}" update
  (cd "$build" && "${apt[@]}" download libhwy-dev '^libhwy1(t64)?$')
  for package in "$build"/*.deb; do dpkg-deb --extract "$package" "$build/root"; done
fi

gtest=/usr/src/googletest
sources=(
  src/backend/cpu/*.cpp src/backend/cuda/{platform,missing}.cpp
  src/layout/*.cpp src/rules/{.,base}/*.cpp src/util/*.cpp
  tests/cpp/{conversion,exact_sum,kernel,rule_kernel,sign_kernel}_test.cpp
  tests/cpp/support/{devices,numbers,reference,reference_rules,rule_cases,simd_targets,simulated_*}.cpp
  "$gtest"/googletest/src/gtest-all.cc "$gtest"/googlemock/src/gmock{-all,_main}.cc
)
flags=(-std=c++20 -ffp-contract=off -fopenmp -Iinclude -Isrc -Itests/cpp -I"$build/root/usr/include"
  -I"$gtest"/google{test,mock}{,/include} -idirafter /usr/include -Wno-psabi
  -ffunction-sections)
for source in "${sources[@]}"; do
  [[ $source == src/backend/* ]] && level=-O2 || level=-O0
  echo "$level -c $source -o $build/$(basename "$source").o"
done | xargs -P "$(nproc)" -L 1 $(command -v ccache) "$triplet-g++" "${flags[@]}"

"$triplet-g++" -fopenmp -Wl,--gc-sections "$build"/*.o -L"$libraries" -lhwy -o "$build/kernel_tests"
"qemu-$cpu" -L "/usr/$triplet" -E "LD_LIBRARY_PATH=$libraries" "$build/kernel_tests" --gtest_brief=1 "$@"
