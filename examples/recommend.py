"""Recommends to each user items that they have not seen, from made-up tastes.

python examples/recommend.py [--users 10000] [--items 50000]

Needs `pip install '.[sparse]'`.
"""

import time

import click
import numpy as np
import scipy.sparse

import dtopk

FACTORS, SEEN, RECOMMENDED = 64, 30, 10


def history(tastes, items):
    """Users x items. Each user has seen some of what suits them best."""
    _, favourites = dtopk.knn(tastes, items, 2 * SEEN, metric="ip")
    seen = favourites[:, ::2].ravel()
    bounds = np.arange(len(tastes) + 1) * SEEN
    return scipy.sparse.csr_array((np.ones(len(seen)), seen, bounds), (len(tastes), len(items)))


@click.command()
@click.option("--users", type=click.IntRange(1), default=10_000)
@click.option("--items", "count", type=click.IntRange(2 * SEEN), default=50_000)
def main(users, count):
    rng = np.random.default_rng(0)
    tastes, items = (rng.standard_normal((n, FACTORS), np.float32) for n in (users, count))
    seen, in_stock = history(tastes, items), rng.random(count) < 0.9

    start = time.perf_counter()
    index = dtopk.Index(items, metric="ip")
    scores, found = index.search(tastes, RECOMMENDED, exclude=seen, where=in_stock)
    seconds = time.perf_counter() - start

    print(f"User 0 has seen {' '.join(map(str, seen[[0]].indices))}, and may like:")
    for item, score in zip(found[0], scores[0], strict=True):
        print(f"  item {item:6}  {score:.1f}")
    print(f"Recommended {RECOMMENDED} of {count} items to each of {users} users in {seconds:.2f} s")


if __name__ == "__main__":
    main()
