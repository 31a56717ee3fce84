#!/usr/bin/env bash
# Unpacks the released crates, which some benchmarks have for a baseline. Run it once before a build.
set -euo pipefail
cd "$(dirname "$0")"

unpack() {
  local commit=$1 name=$2
  local folder="target/released/$commit"
  mkdir -p "$folder"
  tar -xzf "../../tests/released/$commit.tar.gz" -C "$folder"
  sed -i.bak "s/^name = \"tower-stampede\"/name = \"$name\"/" "$folder/Cargo.toml"
}

unpack 7f784c2 first-release
unpack 9ea508c second-release
