"""Approximate top-k of a row that is sharded by hand, as it would be over devices or hosts.

Each shard is told the length of the whole row, so it keeps only its share of the windows. That
share is enough while the winners spread evenly over the shards, and not when they crowd into one.
"""

import numpy as np

import dtopk

N, SHARDS, K, RECALL_TARGET = 1 << 20, 16, 100, 0.95


def sharded_topk(row: np.ndarray) -> dtopk.TopK:
    offsets = range(0, N, N // SHARDS)
    parts = [
        dtopk.approx_topk(
            row[:, start : start + N // SHARDS],
            K,
            recall_target=RECALL_TARGET,
            aggregate_to_topk=False,
            reduction_input_size_override=N,
        )
        for start in offsets
    ]
    return dtopk.merge(parts, K, offsets=offsets)


def report(name: str, row: np.ndarray) -> None:
    found = np.isin(sharded_topk(row).indices, dtopk.topk(row, K).indices)
    print(f"{name}: recall {found.mean():.2f}")


if __name__ == "__main__":
    print(f"Top {K} of {N} in {SHARDS} shards, at recall target {RECALL_TARGET}")
    scores = np.random.default_rng(0).standard_normal((1, N), np.float32)
    report("winners spread evenly", scores)
    scores[:, : N // SHARDS] += 100
    report("winners all in one shard", scores)
