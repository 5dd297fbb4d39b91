"""Finds the five best of 100,000 scores in each of 512 rows, with the `dtopk` command."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROWS, SCORES, K = 512, 100_000, 5


def main() -> None:
    scores = np.random.default_rng(0).standard_normal((ROWS, SCORES), np.float32)
    command = ["dtopk", "run", "scores.npy", "-k", str(K), "-o", "best.npz"]
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "scores.npy"), scores)
        print(f"scores.npy holds {ROWS} x {SCORES} float32\n$ {' '.join(command)}", flush=True)
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", *command], cwd=folder, check=True)
        seconds = time.perf_counter() - started
        with np.load(Path(folder, "best.npz")) as best:
            values, indices = best["values"], best["indices"]

    for row in range(3):
        winners = zip(values[row], indices[row], strict=True)
        print(f"row {row}: " + ", ".join(f"{value:.3f} at {index}" for value, index in winners))
    np.testing.assert_array_equal(values, np.sort(scores)[:, : -K - 1 : -1])
    np.testing.assert_array_equal(values, np.take_along_axis(scores, indices, -1))
    print(f"All {ROWS} rows agree with a full sort. The command took {seconds:.1f} s in all;")
    print("its first run also compiles the kernels.")


if __name__ == "__main__":
    main()
