"""A batch job on every GPU of a cluster: the best-scoring items for each user, from row shards.

    dtopk cluster up /shared/cluster --host "$(hostname)" &    # on one host
    dtopk cluster join /shared/cluster &                       # on each other, once that is up
    python examples/batch_job.py /shared/cluster /shared/work  # anywhere; needs no GPU

The workers write made-up scores into the work folder, unless they are there already. The command
then ranks them into a Zarr store, which survives a crash: run this again to finish it. Last, the
Python interface asks the same files for the best scores of all.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np

import dtopk


def write_shard(path: Path, seed: int, users: int, items: int) -> None:
    draft = path.with_suffix(".partial.npy")
    np.save(draft, np.random.default_rng(seed).standard_normal((users, items), np.float32))
    draft.rename(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cluster", help="the folder given to `dtopk cluster up`")
    parser.add_argument("work", type=Path, help="a folder that all workers see")
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--shards", type=int, default=8)
    parser.add_argument("--users", type=int, default=1024, help="in each shard")
    parser.add_argument("--items", type=int, default=131072)
    options = parser.parse_args()

    work = options.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    shards = [work / f"scores-{number}.npy" for number in range(options.shards)]
    output = work / "best.zarr"

    with dtopk.connect(options.cluster) as client:
        writes = [
            client.submit(write_shard, path, seed, options.users, options.items)
            for seed, path in enumerate(shards)
            if not path.exists()
        ]
        client.gather(writes)

        command = [sys.executable, "-m", "dtopk", "run", *shards, "-k", "100", "-o", output]
        where = ["--cluster", options.cluster, "--device", options.device]
        subprocess.run([*command, *where], check=True)
        print("best items of user 0:", dtopk.read_array(output, "indices")[0, :5].compute())

        scores = dtopk.read_array(shards, device=options.device)
        values, indices = client.compute(list(dtopk.topk(scores, 3, axis=None)), sync=True)
        for value, index in zip(values.tolist(), indices.tolist(), strict=True):
            user, item = divmod(index, options.items)
            print(f"score {value:.4f}: user {user}, item {item}")


if __name__ == "__main__":
    main()
