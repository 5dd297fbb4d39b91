#!/usr/bin/env bash
# Runs one job on every GPU of a SLURM allocation. Requeued, it resumes a .zarr output.
#
#   sbatch --nodes=4 --gpus-per-node=8 cluster/slurm.sh run scores.zarr -k 100 -o best.zarr
#
# Submit it from a folder that the nodes share. They reach the first node by its host name, or
# else by $DTOPK_HOST.
#SBATCH --job-name=dtopk
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
: "${1:?usage: sbatch slurm.sh run|knn ARGUMENT...}"

dir=$(mktemp -d "$PWD/.dtopk-cluster.XXXXXX")
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$dir"' EXIT

dtopk cluster up "$dir" --workers 0 --host "${DTOPK_HOST:-$(hostname)}" &
up=$!
until [[ -e $dir/cluster.json ]]; do
  kill -0 "$up" 2>/dev/null || exit 1 # it has said why
  sleep 0.2
done

# One `join` a node, which starts a worker for each of its GPUs.
srun --ntasks-per-node=1 --cpu-bind=none dtopk cluster join "$dir" 2> >(tee "$dir/joins" >&2) &
workers=$!

dtopk "$@" --cluster "$dir" &
job=$!
while kill -0 "$job" 2>/dev/null; do
  kill -0 "$workers" 2>/dev/null || { echo "dtopk: srun has ended, and left no workers" >&2 && exit 1; }
  sleep 0.2
done
status=0
wait "$job" || status=$?

# Workers end in good order with their scheduler, but not while they start. So let each node first
# say that it is up, or why not.
for _ in {1..600}; do
  spoken=$(grep -cE 'is up, with|^dtopk: ' "$dir/joins" || true)
  if ((spoken >= ${SLURM_JOB_NUM_NODES:-1})) || ! kill -0 "$workers" 2>/dev/null; then break; fi
  sleep 0.2
done
kill "$up" 2>/dev/null || true
wait
exit "$status"
