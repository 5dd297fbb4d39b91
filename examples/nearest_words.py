"""The nearest words of every word in a real vocabulary, from a lazy matrix of all similarities.

    python examples/nearest_words.py [MODEL] [--device cpu|gpu] [--check]

The embeddings are those of sentence-transformers/all-MiniLM-L6-v2 (Apache 2.0), which is downloaded
unless MODEL is a folder. Needs `pip install '.[examples]'`.
"""

import time
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

import click
import dask
import dask.array as da
import numpy as np
import safetensors

import dtopk

EMBEDDINGS = "embeddings.word_embeddings.weight"
NEIGHBOURS = 10
CHECKED_ROWS = 500


def fetch(model, name):
    if not Path(model).is_dir():
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(model, name))
    if not (path := Path(model, name)).is_file():
        raise click.UsageError(f"the folder {model} has no {name}")
    return path.resolve()


def read_unit_vectors(path, library, block_info):
    (start, stop), _ = block_info[None]["array-location"]
    with safetensors.safe_open(path, "numpy") as file:
        vectors = file.get_slice(EMBEDDINGS)[start:stop].astype(np.float32)
    return import_module(library).asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def inner_products(left, right):
    return left @ right.T


def similarity_matrix(path, library, chunk):
    """Cosine similarities, chunked on both axes. Each chunk exists only while it is ranked."""
    with safetensors.safe_open(path, "numpy") as file:
        shape = tuple(file.get_slice(EMBEDDINGS).get_shape())
    chunks = da.core.normalize_chunks((chunk, -1), shape)
    meta = import_module(library).empty((0, 0), np.float32)
    unit = da.map_blocks(read_unit_vectors, str(path), library, chunks=chunks, meta=meta)
    return da.blockwise(inner_products, "ij", unit, "ik", unit, "jk", concatenate=True, meta=meta)


def copy_to_host(chunk):
    return chunk.copy() if isinstance(chunk, np.ndarray) else chunk.get()


def compute(*arrays):
    return dask.compute(*(x.map_blocks(copy_to_host, meta=np.empty(0, x.dtype)) for x in arrays))


def check(similarities, indices):
    """Computes both in one graph, so that the sort sees the very scores that were ranked."""
    sample = slice(None, None, max(len(indices) // CHECKED_ROWS, 1))
    scores, found = compute(*(x[sample][:CHECKED_ROWS] for x in (similarities, indices)))
    expected = np.argsort(-scores, axis=1, kind="stable")[:, : found.shape[1]]
    same = (found == expected).all(axis=1)
    print(f"{same.sum()} of {len(same)} sampled rows have the indices of a stable sort")
    if not same.all():
        raise SystemExit(1)


@click.command()
@click.argument("model", default="sentence-transformers/all-MiniLM-L6-v2")
@click.option("--device", type=click.Choice(["cpu", "gpu"]), default="cpu")
@click.option("--word", "words", multiple=True, default=["king", "paris", "guitar", "tuesday"])
@click.option("--chunk", type=click.IntRange(1), default=4096, help="Words along a chunk's side.")
@click.option("--check", "checked", is_flag=True, help="Compare sampled rows with a stable sort.")
def main(model, device, words, chunk, checked):
    """MODEL is a name on Hugging Face, or a folder with model.safetensors and vocab.txt."""
    vocabulary = fetch(model, "vocab.txt").read_text("utf-8").removesuffix("\n").split("\n")
    if unknown := [word for word in words if word not in vocabulary]:
        raise click.UsageError(f"the vocabulary lacks {', '.join(unknown)}")
    weights = fetch(model, "model.safetensors")

    with ExitStack() as stack:
        if device == "gpu":
            from dask_cuda import LocalCUDACluster

            cluster = LocalCUDACluster(host="127.0.0.1", dashboard_address="127.0.0.1:0")
            stack.enter_context(stack.enter_context(cluster).get_client())
        similarities = similarity_matrix(weights, "cupy" if device == "gpu" else "numpy", chunk)
        nearest = dtopk.topk(similarities, NEIGHBOURS + 1)  # a word is nearest to itself

        seconds = []
        for _ in range(2):
            start = time.perf_counter()
            values, indices = compute(*nearest)
            seconds.append(time.perf_counter() - start)

        for word in words:
            row = vocabulary.index(word)
            pairs = zip(indices[row], values[row], strict=True)
            others = [f"{vocabulary[index]} {value:.2f}" for index, value in pairs if index != row]
            print(f"{word}: {', '.join(others[:NEIGHBOURS])}")
        print(
            f"Built and ranked {len(values)} x {len(values)} similarities in "
            f"{similarities.npartitions} chunks on the {device.upper()}: "
            f"{seconds[0]:.2f} s at first, {seconds[1]:.2f} s again"
        )
        if checked:
            check(similarities, nearest.indices)


if __name__ == "__main__":
    main()
