#!/usr/bin/env bash
# Runs all tests. Arguments go to the test runner, as in `tests/run.sh lock::`.
set -euo pipefail
cd "$(dirname "$0")/.."

if ! command -v "${STAMPEDE_REDIS_SERVER:-redis-server}" >/dev/null; then
  if [ -n "${STAMPEDE_REDIS_SERVER:-}" ]; then
    echo "STAMPEDE_REDIS_SERVER names no program: $STAMPEDE_REDIS_SERVER" >&2
    exit 1
  elif command -v apt-get >/dev/null; then
    as_root=$([ "$(id -u)" = 0 ] || echo sudo)
    $as_root apt-get update
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y redis-server procps
  elif command -v brew >/dev/null; then
    brew install redis
  else
    echo "Install redis-server 6.2 or later, built with TLS, and run this again." >&2
    exit 1
  fi
fi

# The herds need more sockets than the usual soft limit allows.
[ "$(ulimit -n)" = unlimited ] || [ "$(ulimit -n)" -ge 4096 ] || ulimit -n 4096
cargo test --locked -- "$@"
