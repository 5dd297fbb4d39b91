"""Mean recall of `approx_topk` over 20 seeds, on data built to crowd winners into few windows.

    python -m benchmarks.recall [--embeddings model.safetensors]

The word similarities need the `examples` extra, and download the word embeddings of
sentence-transformers/all-MiniLM-L6-v2 unless given a path. A missed target sets the exit status.
"""

import argparse
import sys

import dask.array as da
import numpy as np

import dtopk

TARGETS = (0.8, 0.9, 0.95, 0.99)
SEEDS = range(20)
CHUNKS = 16


def patterns(rows, n, k, target):
    """Functions that make each kind of data, by name. No two rows have the same winners."""
    rng = np.random.default_rng(0)
    windows, _ = dtopk.xla.approx_top_k_reduction_output_size(n, 2, k, target, False)
    position, place = np.arange(n, dtype=np.int32), rng.integers(0, n, (rows, 1), np.int32)

    def noise():
        return rng.standard_normal((rows, n), np.float32)

    def periodic(period):
        return noise() / 100 - ((position + place) % period).astype(np.float32)

    def in_one_chunk():
        lifted = position * CHUNKS // n == place * CHUNKS // n
        return da.from_array(noise() + np.float32(100) * lifted, (rows, n // CHUNKS), name=False)

    return {
        "independent": noise,
        "sorted": lambda: np.sort(noise()),
        "random walk": lambda: noise().cumsum(axis=1),
        "one hot spot": lambda: noise() - np.abs(position - place).astype(np.float32),
        "period of 256": lambda: periodic(256),
        "period of the window count": lambda: periodic(windows),
        f"Dask, all winners in one of {CHUNKS} chunks": in_one_chunk,
    }


def mean_recall(x, k, target):
    """The share of each row's true top `k` that is found, as a mean over rows and seeds."""
    data = np.asarray(x)
    kth_best = np.partition(data, -k)[:, -k, None]
    found = []
    for seed in SEEDS:
        indices = np.asarray(dtopk.approx_topk(x, k, recall_target=target, seed=seed).indices)
        assert np.diff(np.sort(indices)).all(), "an index repeats"
        found.append(np.mean(np.take_along_axis(data, indices, 1) >= kth_best))
    return float(np.mean(found))


def word_similarities(path, rows):
    """The cosine similarities of some words to all 30,522 of the vocabulary."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    path = path or hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    with safe_open(path, "numpy") as file:
        words = file.get_tensor("embeddings.word_embeddings.weight").astype(np.float32)
    words /= np.linalg.norm(words, axis=1, keepdims=True)
    return np.random.default_rng(0).choice(words, rows, replace=False) @ words.T


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--embeddings", help="the model's safetensors file")
    similarities = word_similarities(parser.parse_args().embeddings, rows=256)

    table, missed = {}, 0
    for k in 10, 100, 1000:
        for target in TARGETS:
            # More rows steady the mean of a small k. Longer ones leave a large k much to reduce.
            shape = (64, 1 << 16) if k < 1000 else (4, 1 << 20)
            makers = patterns(*shape, k, target) | {"word similarities": lambda: similarities}
            for name, make in makers.items():
                recall = mean_recall(make(), k, target)
                missed += recall < target
                cell = f"{recall:.3f}" if recall >= target else f"**{recall:.3f} (missed)**"
                table.setdefault(name, {}).setdefault(k, []).append(cell)

    print("| Data | k |", " | ".join(f"Target {target}" for target in TARGETS), "|")
    print("|---" * (2 + len(TARGETS)) + "|")
    for name, by_k in table.items():
        for k, cells in by_k.items():
            print(f"| {name} | {k} |", " | ".join(cells), "|")
    sys.exit(f"{missed} targets missed" if missed else 0)


if __name__ == "__main__":
    main()
