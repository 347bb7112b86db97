import os

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from ccdd import UserError
from ccdd.data.prepare import load_tokenizer, prepare
from ccdd.data.sources.build import make_source
from ccdd.data.tokenizers.tokenizer import Tokenizer
from ccdd.encoders import cache as cache_module
from ccdd.encoders.base import EncoderSetup, LookupEncoder, build_encoder, restore_encoder
from ccdd.encoders.cache import LatentCache
from ccdd.encoders.contextual import ContextualEncoder, align, principal_components
from ccdd.encoders.settings import EncoderSettings
from tests.support.pretrained import save_qwen3

CPU = torch.device("cpu")
STORIES = make_source({"kind": "stories", "train_size": 12})


def encoder_of(folder, layer=-1, dim=8, tokenizer=None):
    return ContextualEncoder(str(folder), None, layer, dim, tokenizer or Tokenizer.from_pretrained(str(folder)))


@pytest.mark.parametrize("layer", [0, 2, 3, 4, -1, -2])
def test_qwen3_targets_are_a_layers_first_dimensions_standardised(qwen3, layer):
    encoder = encoder_of(qwen3, layer, dim=32)
    tokens = torch.tensor([encoder.tokenizer.encode("The cat sat near the old mill.")])
    states = AutoModel.from_pretrained(qwen3)(tokens, output_hidden_states=True).hidden_states[layer][..., :32]
    expected = (states - states.mean(-1, keepdim=True)) / (states.var(-1, keepdim=True) + 1e-6).sqrt()
    torch.testing.assert_close(encoder(tokens), expected, atol=2e-3, rtol=1e-3)
    assert encoder.tokenizer.mask_id == encoder.table_size and not encoder.reads_masks


def test_padding_and_sequences_longer_than_the_encoders_window(roberta):
    encoder, tokens = encoder_of(roberta), torch.randint(5, 200, (2, 45), generator=torch.Generator().manual_seed(0))
    padded = encoder(tokens, torch.arange(45) < torch.tensor([[7], [45]]))
    assert encoder.window == 20 and padded.isfinite().all()
    torch.testing.assert_close(padded[:1, :7], encoder(tokens[:1, :7]), atol=2e-3, rtol=1e-3)
    torch.testing.assert_close(padded[1:, 20:40], encoder(tokens[1:, 20:40]), atol=2e-3, rtol=1e-3)


def test_principal_components_find_planted_directions():
    torch.manual_seed(0)
    states = torch.randn(20_000, 4) * torch.tensor([0.1, 5.0, 0.1, 2.0]) + 7
    torch.testing.assert_close(
        principal_components(states, 2, False).matrix, torch.eye(4)[:, [1, 3]], atol=0.02, rtol=0
    )
    whitened = principal_components(states, 2, True)(states)
    torch.testing.assert_close((whitened.T.cov(), whitened.mean(0)), (torch.eye(2), torch.zeros(2)), atol=1e-3, rtol=0)


def test_a_checkpoints_state_gives_the_same_targets_and_refuses_other_weights(qwen3, tmp_path):
    tokenizer = Tokenizer.from_pretrained(str(qwen3))
    batch = prepare(STORIES, "train", tokenizer, 16, tmp_path).batch(np.arange(12))
    encoder = build_encoder(
        EncoderSetup(EncoderSettings(str(qwen3), dim=4), tokenizer, lambda rows: batch, 16, tmp_path, CPU)
    )
    assert torch.equal(restore_encoder(encoder.state(), tokenizer)(batch.tokens), encoder(batch.tokens))
    assert sum(value.numel() for value in encoder.state().values() if isinstance(value, torch.Tensor)) == 48 * 5
    with pytest.raises(UserError, match="other weights"):
        restore_encoder(encoder.state(), tokenizer, str(save_qwen3(tmp_path / "other", seed=1)))


def test_documents_end_with_the_token_that_the_encoders_own_pipeline_appends(qwen3, roberta, gpt2, tmp_path):
    own = AutoTokenizer.from_pretrained(qwen3)
    tokenizer = load_tokenizer(str(qwen3), STORIES, 16, tmp_path)
    assert [*tokenizer.encode("The cat"), tokenizer.eos_id] == own("The cat")["input_ids"]
    assert tokenizer.eos_id != own.eos_token_id and encoder_of(qwen3, tokenizer=tokenizer).shares_tokenizer
    for folder in map(str, (roberta, gpt2)):
        assert load_tokenizer(folder, STORIES, 16, tmp_path).state() == Tokenizer.from_pretrained(folder).state()


def test_an_encoder_of_the_first_release_keeps_the_declared_separator(qwen3, tmp_path):
    own, chars = AutoTokenizer.from_pretrained(qwen3), load_tokenizer("chars", STORIES, 16, tmp_path)
    state = encoder_of(qwen3, tokenizer=chars).stored()
    assert restore_encoder(state, chars).own_tokenizer.eos_id == own.pad_token_id
    released = restore_encoder({key: state[key] for key in state.keys() - {"kind", "tokenizer"}}, chars)
    assert released.own_tokenizer.eos_id == own.eos_token_id
    assert restore_encoder(released.stored(), chars).key == released.key
    with pytest.raises(UserError, match="another tokenizer"):
        restore_encoder(state | {"tokenizer": chars.fingerprint}, chars)


def test_a_damaged_projection_is_fitted_again(qwen3, tmp_path):
    tokenizer = Tokenizer.from_pretrained(str(qwen3))
    batch = prepare(STORIES, "train", tokenizer, 16, tmp_path).batch(np.arange(12))
    arguments = (EncoderSettings(name=str(qwen3), dim=4), tokenizer, lambda rows: batch, 16, tmp_path, CPU)
    matrix = build_encoder(EncoderSetup(*arguments)).projection.matrix
    (path,) = tmp_path.glob("projections/*.json")
    path.write_text(path.read_text().replace("AAAA", "AAAB"))
    assert torch.equal(build_encoder(EncoderSetup(*arguments)).projection.matrix, matrix)


def test_the_lookup_table_is_standardised():
    variance, mean = torch.var_mean(LookupEncoder.random(50, 32)(torch.arange(50)[None]), -1)
    torch.testing.assert_close((variance, mean), (torch.ones(1, 50), torch.zeros(1, 50)))


def test_alignment_follows_the_characters(qwen3, tmp_path):
    ours, theirs = load_tokenizer("chars", STORIES, 64, tmp_path), Tokenizer.from_pretrained(str(qwen3))
    short, long = [*ours.encode("The cat"), ours.eos_id, *ours.encode("The")], ours.encode("The cat ran near")
    tokens = torch.tensor([short + [0] * 5, long])
    found, real, weights = align(tokens, torch.arange(16) < torch.tensor([[11], [16]]), ours, theirs)
    pieces = theirs.pieces(found[0, real[0]].tolist())
    assert pieces == ["The", " cat", "\n", "The"]
    assert weights[0, :11].argmax(-1).tolist() == [0] * 3 + [1] * 4 + [2] + [3] * 3
    assert (weights[0, :11].amax(-1) == 1).all()

    *_, backward = align(torch.tensor([theirs.encode("The cat")]), None, theirs, ours)
    torch.testing.assert_close(backward[0], torch.tensor([[1 / 3] * 3 + [0] * 4, [0] * 3 + [1 / 4] * 4]))


def test_another_tokenizer_gets_the_states_of_the_same_text(qwen3, roberta):
    other = encoder_of(qwen3, tokenizer=Tokenizer.from_pretrained(str(roberta)))
    own, text = encoder_of(qwen3), "The dog near the old barn, café 字."
    ours, theirs = (encoder(torch.tensor([encoder.tokenizer.encode(text)])) for encoder in (other, own))
    assert ours.shape[1] > theirs.shape[1]
    torch.testing.assert_close(ours[0, [0, -1]], theirs[0, [0, -1]], atol=2e-3, rtol=1e-3)


class TestCache:
    @pytest.fixture
    def cache(self, qwen3, tmp_path, monkeypatch):
        monkeypatch.setattr(cache_module, "MIN_CHUNK_TOKENS", 16 * 5)
        encoder = encoder_of(qwen3, dim=32)
        return LatentCache(tmp_path, prepare(STORIES, "train", encoder.tokenizer, 16, tmp_path), encoder)

    def assert_right(self, cache):
        expected = cache.encoder(cache.split.batch(np.arange(len(cache.split))).tokens)
        np.testing.assert_allclose(cache.fill(CPU)[np.arange(len(cache.split))], expected, atol=4e-3)

    def test_it_holds_the_targets_in_64_bytes_a_token(self, cache):
        self.assert_right(cache)
        assert (cache.folder / "latents.f16").stat().st_size == 64 * cache.split.tokens.size

    def test_the_encoder_is_moved_to_the_device_before_it_encodes(self, cache, monkeypatch):
        calls = []
        monkeypatch.setattr(cache.encoder, "to", calls.append)
        monkeypatch.setattr(cache, "_encode", calls.append)
        cache.fill(torch.device("cuda", 1))
        assert calls[:2] == [torch.device("cuda", 1), 0]

    def test_an_interrupted_fill_encodes_only_what_is_missing(self, cache, monkeypatch):
        encode, calls = cache._encode, []

        def flaky(chunk):
            calls.append(chunk)
            if calls == [0, 1, 2]:
                raise KeyboardInterrupt
            encode(chunk)

        monkeypatch.setattr(cache, "_encode", flaky)
        with pytest.raises(KeyboardInterrupt):
            cache.fill(CPU)
        self.assert_right(cache)
        assert calls == [0, 1, 2, *cache.chunks[2:]]

    def test_a_cut_off_file_is_encoded_again(self, cache):
        cache.fill(CPU)
        os.truncate(cache.folder / "latents.f16", 1000)
        self.assert_right(cache)

    @pytest.mark.parametrize("damage", ["bit", "cut", "checksum"])
    def test_damage_while_training_costs_only_the_chunks_that_it_hit(self, cache, damage, monkeypatch):
        rows, last = np.arange(len(cache.split)), cache.chunks[-1]
        expected, latents = cache.fill(CPU)[rows], cache.fill(CPU)
        encode, calls = cache._encode, []
        monkeypatch.setattr(cache, "_encode", lambda chunk: calls.append(chunk) or encode(chunk))
        with (cache.folder / ("latents.crc" if damage == "checksum" else "latents.f16")).open("r+b") as file:
            file.seek(-2, 2)
            if damage == "cut":
                file.truncate(last * cache.chunk_rows * cache.row_bytes)
            else:
                content = file.read()
                file.seek(-len(content), 2)
                file.write(bytes([content[0] ^ 1]))
        assert np.array_equal(latents[rows], expected)
        assert calls == [last] and last > 0

    def test_a_restored_encoder_keeps_its_projection_and_fills_a_cache_of_its_own(self, cache, tmp_path):
        cache.fill(CPU, progress=False)
        state = cache.encoder.stored() | {"matrix": cache.encoder.projection.matrix.flip(1)}
        restored = LatentCache(tmp_path, cache.split, restore_encoder(state, cache.encoder.tokenizer))
        rows = np.arange(len(cache.split))
        np.testing.assert_allclose(restored.fill(CPU, progress=False)[rows], cache[rows][..., ::-1], atol=4e-3)

    def test_other_targets_or_tokens_get_another_cache(self, cache, qwen3, tmp_path):
        encoders = [
            encoder_of(qwen3, 2, 32),
            encoder_of(qwen3, dim=8),
            encoder_of(save_qwen3(tmp_path / "b", 1), dim=32),
        ]
        others = [LatentCache(tmp_path, cache.split, encoder) for encoder in encoders]
        others.append(
            LatentCache(tmp_path, prepare(STORIES, "valid", cache.encoder.tokenizer, 16, tmp_path), cache.encoder)
        )
        assert len({cache.folder, *(other.folder for other in others)}) == 5
