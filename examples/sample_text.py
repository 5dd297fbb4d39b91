"""Samples from a language model with and without `dtopk.patch_torch()`, and times its top-k.

    python examples/sample_text.py [MODEL] [--device cpu|cuda] [--prompt TEXT]

The model is distilbert/distilgpt2 (Apache 2.0), which is downloaded unless MODEL is a folder. Needs
`pip install torch transformers`.
"""

import time
from contextlib import nullcontext

import click
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import dtopk


def now(device):
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


@torch.inference_mode()
def sample(model, tokens, count, k):
    """`count` more tokens, and the seconds spent in top-k. Nothing here knows of dtopk."""
    torch.manual_seed(0)
    seconds = 0
    for _ in range(count):
        logits = model(tokens, logits_to_keep=1).logits[:, -1]
        began = now(tokens.device)
        logits, choices = logits.topk(k)
        seconds += now(tokens.device) - began
        tokens = torch.cat([tokens, choices.gather(1, logits.softmax(1).multinomial(1))], 1)
    return tokens[0], seconds


@click.command()
@click.argument("name", metavar="[MODEL]", default="distilbert/distilgpt2")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu")
@click.option("--prompt", default="The ten hottest days of the year")
@click.option("--tokens", "count", type=click.IntRange(1), default=60)
@click.option("-k", type=click.IntRange(1), default=50)
def main(name, device, prompt, count, k):
    """MODEL is a name on Hugging Face, or a folder."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name).to(device)
    tokens, texts = tokenizer(prompt, return_tensors="pt").input_ids.to(device), set()
    for label, context in ("PyTorch", nullcontext), ("dtopk", dtopk.patch_torch):
        with context():
            sample(model, tokens, 1, k)  # the first call loads a kernel
            sampled, seconds = sample(model, tokens, count, k)
        texts.add(text := tokenizer.decode(sampled))
        print(f"{label}, with {1000 * seconds:.1f} ms in top-k:\n{text}\n")
    print("The texts are equal." if len(texts) == 1 else "The texts differ.")


if __name__ == "__main__":
    main()
