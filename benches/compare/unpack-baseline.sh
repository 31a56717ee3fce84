#!/usr/bin/env bash
# Unpacks a git revision of the crate, which some benchmarks have for a baseline. Run it before a build.
set -euo pipefail
cd "$(dirname "$0")"
revision=${1:?usage: $0 REVISION}
folder=target/baseline

rm -rf "$folder"
mkdir -p "$folder"
git -C ../.. archive "$revision" Cargo.toml README.md benches/hit.rs docs src | tar -xm -C "$folder"
sed -i.bak 's/^name = "tower-stampede"/name = "baseline"/' "$folder/Cargo.toml"
