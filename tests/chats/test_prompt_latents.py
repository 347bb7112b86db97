"""Nothing of a reply reaches the model through the latents of the turns before it."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import ccdd
from ccdd.data.prepare import prepare
from ccdd.data.sources.build import make_source
from ccdd.encoders.base import by_blocks
from ccdd.encoders.cache import LatentCache
from ccdd.encoders.contextual import ContextualEncoder
from ccdd.methods.build import build_method
from ccdd.models.likelihood import clean_batch


@pytest.mark.parametrize("block_length", [None, 11])
def test_a_prompts_latents_ignore_its_reply_and_every_later_turn(block_length, trained, roberta, chats, tmp_path):
    spec = ccdd.load(trained).spec
    spec = replace(
        spec, method=build_method(spec.name, spec.method.tokens, block_length=block_length), latent_masking="reencode"
    )
    encoder = ContextualEncoder(str(roberta), None, -1, 4, spec.tokenizer)
    chat = chats[0]
    other_end, other_middle = [*chat[:3], chats[1][3]], [chat[0], chats[1][1], *chat[2:]]
    (path := tmp_path / "a.json").write_text(json.dumps([{"messages": one} for one in (chat, other_middle, other_end)]))
    split = prepare(make_source({"kind": "text", "valid": str(path)}), "valid", spec.tokenizer, 80, tmp_path)
    batch = split.batch(range(6))

    def prompts_agree(latents):
        """In the rows that differ first in their own reply: the first turn's, and the second's."""
        return [
            torch.equal(latents[one, ~batch.scored[one]], latents[other, ~batch.scored[other]])
            for one, other in [(0, 2), (1, 5)]
        ]

    clean = clean_batch(batch, spec, encoder)
    assert prompts_agree(clean.latents) == prompts_agree(clean.reencode(batch.tokens)) == [True, True]
    assert prompts_agree(clean_batch(replace(batch, prompts_apart=False), spec, encoder).latents) == [False, False]
    cache = LatentCache(tmp_path, split, by_blocks(encoder, block_length)).fill(torch.device("cpu"), progress=False)
    assert prompts_agree(torch.as_tensor(cache[np.arange(6)])) == [True, True]
    whole = by_blocks(encoder, block_length)(batch.tokens)
    assert torch.equal(clean.latents[batch.scored], whole[batch.scored])
