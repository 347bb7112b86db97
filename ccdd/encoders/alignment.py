"""Carries an encoder's states over to the tokens of another tokenizer, by character offsets."""

from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ccdd.data.tokenizers.tokenizer import Tokenizer

Span = tuple[int, int]


class Alignment(NamedTuple):
    tokens: Tensor  # [B, M]: the same text in the encoder's tokens
    real: Tensor  # [B, M] bool
    weights: Tensor  # [B, L, M]: each row sums to 1


def _retokenize(ids: list[int], ours: Tokenizer, theirs: Tokenizer) -> tuple[list[Span], list[int], list[Span]]:
    """Our tokens' spans in the decoded text, and the encoder's tokens with theirs."""
    our_spans: list[Span] = []
    their_ids: list[int] = []
    their_spans: list[Span] = []
    cursor = 0
    for is_end, run in groupby(zip(ids, ours.pieces(ids), strict=True), lambda pair: pair[0] == ours.eos_id):
        pieces = ["\n" if is_end else piece for _, piece in run]
        if is_end:
            found, offsets = [theirs.eos_id] * len(pieces), [(i, i + 1) for i in range(len(pieces))]
        else:
            found, offsets = theirs.encode_with_offsets("".join(pieces))
        their_ids += found
        their_spans += [(cursor + start, cursor + end) for start, end in offsets]
        for piece in pieces:  # a token that only begins a character belongs to that character
            our_spans.append((cursor, cursor + max(len(piece), 1)))
            cursor += len(piece)
    return our_spans, their_ids or [theirs.eos_id], their_spans or [(0, 1)]


def align(tokens: Tensor, attention_mask: Tensor | None, ours: Tokenizer, theirs: Tokenizer) -> Alignment:
    """A token gets the mean of the encoder's tokens that share characters with it, weighted by how many.

    One that shares none, such as white space that the encoder drops, gets the nearest.
    """
    lengths = [tokens.shape[1]] * len(tokens) if attention_mask is None else attention_mask.sum(1).tolist()
    rows = [_retokenize(row[:length], ours, theirs) for row, length in zip(tokens.tolist(), lengths, strict=True)]

    def stack(lists: list, padding: int) -> Tensor:
        return pad_sequence([torch.tensor(values) for values in lists], True, padding).to(tokens.device)

    our_spans = stack([spans + [(0, 1)] * (tokens.shape[1] - len(spans)) for spans, _, _ in rows], 0)[:, :, None]
    their_ids = stack([ids for _, ids, _ in rows], -1)
    their_spans = stack([spans for _, _, spans in rows], 0)[:, None]
    real = their_ids >= 0
    shared = our_spans[..., 1].minimum(their_spans[..., 1]) - our_spans[..., 0].maximum(their_spans[..., 0])
    shared = shared.float().masked_fill(~real[:, None], -torch.inf)  # below 0 it is minus the distance
    weights = shared.clamp(min=0)
    nearest = shared.argmax(-1, keepdim=True)
    weights.scatter_(-1, nearest, weights.gather(-1, nearest).clamp(min=1))
    return Alignment(their_ids.masked_fill(~real, theirs.pad_id), real, weights / weights.sum(-1, keepdim=True))
