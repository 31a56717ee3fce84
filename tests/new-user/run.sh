#!/usr/bin/env bash
# Builds and runs an empty project that has only what the README gives it.
# Usage: run.sh package|git. With `git` it gets the last commit.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
project=$(mktemp -d)
trap 'rm -rf "$project"' EXIT
export CARGO_TARGET_DIR="$root/target/new-user"

case "${1:-}" in
  package)
    cargo package --manifest-path "$root/Cargo.toml" --allow-dirty --no-verify
    mkdir "$project/crate"
    tar -xzf "$CARGO_TARGET_DIR"/package/*.crate --touch --strip-components 1 -C "$project/crate"
    origin=(--path "$project/crate") ;;
  git) origin=(--git "file://$root" tower-stampede) ;;
  *) echo "usage: $0 package|git" >&2; exit 2 ;;
esac

cargo new --quiet --vcs none "$project/shop"
cd "$project/shop"
cargo add --quiet "${origin[@]}"
cargo add --quiet axum tokio --features tokio/full
awk '/^```rust/ { inside = 1; next } inside && /^```/ { exit } inside' "$root/README.md" > src/main.rs
cargo build --quiet
cp "$root/tests/new-user/shop.rs" src/main.rs
cargo run --quiet
