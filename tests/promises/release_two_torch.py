"""The part of `release_two.py` that needs PyTorch. It takes the same arguments. Never edit it."""

import sys
from pathlib import Path

import torch

import dtopk
import dtopk.frameworks.torch.operators

X = (torch.arange(6 * 40, dtype=torch.float32).reshape(6, 40) * 37) % 101


class Selecting(torch.nn.Module):
    def forward(self, x):
        best = dtopk.topk(x, 3)
        halves = [dtopk.topk(half, 3) for half in x.split(20, 1)]
        return (
            *best,
            *dtopk.topk(x, 3, largest=False, lengths=torch.arange(6) + 3),
            *dtopk.topk(x, 3, where=x > 50),
            *dtopk.approx_topk(x, 3, recall_target=0.5, seed=7),
            *dtopk.group_topk(x, 2, torch.arange(40) % 4, num_groups=4),
            *dtopk.merge(halves, 3, offsets=[0, 20]),
            dtopk.take_along_axis(-x, best.indices),
        )


def main(file, store):
    if store:
        program = torch.export.export(Selecting(), (X,))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # which holds the paths of the machine
        torch.export.save(program, file)
    found = torch.export.load(file).module()(X)
    assert torch.equal(found[0], X.sort(descending=True).values[:, :3])
    torch.testing.assert_close(found, Selecting()(X), rtol=0, atol=0)
    with dtopk.patch_torch():
        assert torch.arange(100_000).topk(2).indices.tolist() == [99_999, 99_998]


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve() / "selecting.pt2", "--store" in sys.argv)
