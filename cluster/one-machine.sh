#!/usr/bin/env bash
# Runs one job on a cluster of this machine's GPUs, or of its cores if it has none.
#
#   cluster/one-machine.sh run scores.zarr -k 100 -o best.zarr
set -euo pipefail
: "${1:?usage: one-machine.sh run|knn ARGUMENT...}"

dir=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$dir"' EXIT

dtopk cluster up "$dir" &
up=$!
until [[ -e $dir/cluster.json ]]; do
  kill -0 "$up" 2>/dev/null || exit 1 # it has said why
  sleep 0.2
done

dtopk "$@" --cluster "$dir"
