#!/usr/bin/env bash
# Checks today's crate against the released ones, which the archives hold:
#   git archive COMMIT Cargo.toml README.md benches/hit.rs docs examples src tests \
#     ':!tests/released' ':!examples/rpc' | gzip -9n
# Their examples, tests and tool must compile against today's API, and `deploy.rs` runs each release
# beside today's crate on one Redis.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
workspace="$root/target/released"
export CARGO_TARGET_DIR="$root/target"

# The released library is renamed, so the name `tower_stampede` in its programs means today's.
unpack() {
  local commit=$1 name=$2 folder=$3 way_to_root=$4
  mkdir -p "$folder"
  tar -xzf "$root/tests/released/$commit.tar.gz" -C "$folder"
  sed -i.bak -e "s/^name = \"tower-stampede\"/name = \"$name\"/" \
    -e "s|path = \"\\.\"|path = \"$way_to_root\"|" "$folder/Cargo.toml"
}

# The releases are one workspace, so that today's crate and all dependencies are built once.
rm -rf "$workspace"
unpack 9ea508c second-release "$workspace" ../..
unpack 7f784c2 first-release "$workspace/first" ../../..
cp "$root/Cargo.lock" "$root/tests/released/deploy.rs" "$workspace"
cd "$workspace"
sed -i.bak '/^\[profile/,$d' first/Cargo.toml
# Only as an example can the tool use today's crate, which is a development dependency.
cp src/bin/stampede.rs examples/tool.rs
cat >> Cargo.toml <<'END'

[dev-dependencies.first-release]
path = "first"

# The tests name these two, which the library has only with features that are off here.
[dev-dependencies.metrics]
version = "0.25"

[dev-dependencies.rustls]
version = "0.23"
default-features = false

[[test]]
name = "deploy"
path = "deploy.rs"

[workspace]
END

cargo check --workspace --examples --bench hit --test suite --test allocations
cargo clippy --workspace --test deploy --no-deps -- -D warnings
cargo test --workspace --test deploy
