"""Caches that a release wrote are found and read, without any work being done again. Never regenerate them."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ccdd.data.prepare import load_tokenizer, prepare
from ccdd.data.sources import shards
from ccdd.data.sources.build import make_source
from ccdd.encoders.base import standardise
from ccdd.encoders.cache import LatentCache


@pytest.mark.parametrize("name", ["cache1", "cache2"])
def test_a_stored_cache_gives_its_tokens_and_latents(name, tmp_path, monkeypatch):
    cache, text = shutil.copytree(Path(__file__).parent / name, tmp_path / "cache"), tmp_path / "a.txt"
    text.write_text("one two\nthree four\nfive six\nseven\n")
    monkeypatch.setattr(shards.Shard, "read", lambda *_: pytest.fail("the text was read again"))
    source = make_source({"kind": "text", "train": str(text), "holdout": 1})
    tokenizer = load_tokenizer("chars", source, 8, cache)
    split = prepare(source, "train", tokenizer, 8, cache)
    batch = split.batch(np.arange(len(split)))
    assert tokenizer.decode(batch.tokens[batch.real]) == "one two\nthree four\nfive six\n"
    encoder = SimpleNamespace(dim=4, key="powers", to=lambda device: None)
    latents = LatentCache(cache, split, encoder).fill(torch.device("cpu"))
    expected = standardise((batch.tokens[..., None] + 2.0) ** torch.arange(4))
    np.testing.assert_allclose(latents[np.arange(len(split))], expected, atol=2e-3)
