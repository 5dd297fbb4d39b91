#!/usr/bin/env bash
# Runs one job on workers on SSH hosts. This machine runs the scheduler, and needs no GPU.
#
#   cluster/ssh-hosts.sh gpu1,gpu2 run scores.zarr -k 100 -o best.zarr
#
# The hosts must see this folder, the data and dtopk under the same paths, and reach this machine
# by its host name, or else by $DTOPK_HOST.
set -euo pipefail
: "${2:?usage: ssh-hosts.sh HOST[,HOST...] run|knn ARGUMENT...}"
read -rd '' -a hosts <<<"${1//[,$'\r']/ }" || true
shift

dir=$(mktemp -d "$PWD/.dtopk-cluster.XXXXXX")
# As the scheduler ends, so do the workers on every host.
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$dir"' EXIT

dtopk cluster up "$dir" --workers 0 --host "${DTOPK_HOST:-$(hostname)}" &
up=$!
until [[ -e $dir/cluster.json ]]; do
  kill -0 "$up" 2>/dev/null || exit 1 # it has said why
  sleep 0.2
done

join=$(printf '%q ' exec "$(realpath -s "$(command -v dtopk)")" cluster join "$dir")
workers=()
for host in "${hosts[@]}"; do
  ssh -n -o BatchMode=yes -- "$host" "$join" 2> >(tee "$dir/join-${#workers[@]}" >&2) &
  workers+=($!)
done

dtopk "$@" --cluster "$dir" &
job=$!
while kill -0 "$job" 2>/dev/null; do
  kill -0 "${workers[@]}" 2>/dev/null || { echo "dtopk: no host has workers left" >&2 && exit 1; }
  sleep 0.2
done
status=0
wait "$job" || status=$?

# Workers end in good order with their scheduler, but not while they start. So let each host first
# say that it is up, or why not.
for _ in {1..600}; do
  for i in "${!workers[@]}"; do
    if grep -q 'is up, with' "$dir/join-$i" || ! kill -0 "${workers[i]}" 2>/dev/null; then
      unset 'workers[i]'
    fi
  done
  ((${#workers[@]})) || break
  sleep 0.2
done
kill "$up" 2>/dev/null || true
wait
exit "$status"
