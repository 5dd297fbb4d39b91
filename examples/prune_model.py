"""Prunes a language model by magnitude, across all its layers at once, and prints what that costs.

    python examples/prune_model.py [MODEL] [--device cpu|cuda]

The model is distilbert/distilgpt2 (Apache 2.0), which is downloaded unless MODEL is a folder. Needs
`pip install torch transformers`.
"""

import click
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import dtopk

TEXT = (
    "The river rose through the night, and by morning the water had reached the steps of the "
    "town hall. People carried their furniture upstairs and waited for the rain to stop."
)


@click.command()
@click.argument("name", metavar="[MODEL]", default="distilbert/distilgpt2")
@click.option("--device", default="cuda" if torch.cuda.is_available() else "cpu")
@torch.no_grad()
def main(name, device):
    model = AutoModelForCausalLM.from_pretrained(name).to(device).eval()
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids.to(device)
    embeddings = [m.weight for m in model.modules() if isinstance(m, torch.nn.Embedding)]
    weights = {
        key: weight
        for key, weight in model.named_parameters()
        if weight.ndim == 2 and not any(weight is embedding for embedding in embeddings)
    }
    total = sum(weight.numel() for weight in weights.values())

    print("Pruned  Weights left  Threshold  Loss")
    for share in 0, 0.1, 0.2, 0.3, 0.5:
        k = round(total * (1 - share))
        threshold = dtopk.kth(weights, k, axis=None, by_magnitude=True).values.abs()
        for key, mask in dtopk.topk_mask(weights, k, axis=None, by_magnitude=True).items():
            weights[key].mul_(mask)
        left = sum(int(weight.count_nonzero()) for weight in weights.values())
        loss = model(tokens, labels=tokens).loss
        print(f"{share:6.0%}  {left:12,}  {threshold:9.4f}  {loss:4.2f}")


if __name__ == "__main__":
    main()
