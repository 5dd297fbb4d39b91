import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent


def run(example, *arguments):
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, ROOT / "examples" / example, *arguments]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=90, env=os.environ | {"PYTHONPATH": path}
    )


@pytest.fixture
def model(tmp_path):
    """Words on an arc, each further from the last, so that the nearest to w0 are w1, w2, ..."""
    safetensors = pytest.importorskip("safetensors.numpy")
    angles = np.linspace(0.2, 1.7, 60) ** 2
    vectors = np.stack([np.cos(angles), np.sin(angles)], 1) * np.arange(1, 61)[:, None]
    weights = {"embeddings.word_embeddings.weight": vectors.astype(np.float16)}
    safetensors.save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "vocab.txt").write_text("".join(f"w{number}\n" for number in range(60)))
    return tmp_path


def test_nearest_words(model, device):
    options = "--word", "w0", "--chunk", "25", "--check", "--device", device.name
    result = run("nearest_words.py", model, *options)
    assert result.returncode == 0, result.stderr
    assert re.findall(r"w(\d+)", result.stdout) == [str(number) for number in range(11)]
    assert "60 x 60 similarities in 9 chunks" in result.stdout
    assert "60 of 60 sampled rows" in result.stdout


def test_nearest_words_names_an_unknown_word(model):
    result = run("nearest_words.py", model, "--word", "zebra")
    assert result.returncode != 0
    assert "the vocabulary lacks zebra" in result.stderr


def test_hottest_days():
    result = run("hottest_days.py", "--days", "800", "--latitudes", "6")
    assert result.returncode == 0, result.stderr
    months, values = np.array(re.findall(r"201\d-(\d\d)-\d\d  (\S+) degC", result.stdout), float).T
    assert len(values) == 10
    assert (np.diff(values) <= 0).all()
    assert set(months) <= {5, 6, 7, 8, 9}


def test_recommend():
    result = run("recommend.py", "--users", "20", "--items", "500")
    assert result.returncode == 0, result.stderr
    seen = re.search("has seen (.*), and", result.stdout)[1].split()
    recommended = re.findall(r"item +(\d+)", result.stdout)
    assert (len(seen), len(recommended), len({*seen, *recommended})) == (30, 10, 40)


def test_sample_text(tmp_path):
    """With an untrained model, whose vocabulary is large enough for dtopk to take the call."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(10_000)}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    config = transformers.GPT2Config(vocab_size=10_000, n_embd=32, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    result = run("sample_text.py", tmp_path, "--tokens", "5")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("ms in top-k") == 2
    assert result.stdout.endswith("The texts are equal.\n")
