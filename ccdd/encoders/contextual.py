"""Targets from a layer of a frozen pretrained model: carried over to our tokens, and projected to the latent's size."""

from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ccdd.common.devices import has_bf16
from ccdd.common.errors import explained, require
from ccdd.common.hub import hub_commit, without_hub_code
from ccdd.common.registry import register
from ccdd.common.storage import fingerprint
from ccdd.data.tokenizers.tokenizer import Tokenizer, load_separators
from ccdd.encoders.base import Encoder, EncoderSetup, digest, standardise

FITTING_TOKENS = 32_768
READ_TOKENS = 4096  # in one encoder pass while fitting
Span = tuple[int, int]


class Projection(NamedTuple):
    mean: Tensor  # [width]
    matrix: Tensor  # [width, dim]

    def __call__(self, states: Tensor) -> Tensor:
        return (states - self.mean) @ self.matrix


def principal_components(states: Tensor, dim: int, whiten: bool) -> Projection:
    """Fitted on states [N, width]. Whitening gives each component the same variance."""
    require(
        len(states) > dim,
        f"{len(states)} tokens are too few to fit {dim} principal components. Add text, or lower encoder.dim.",
    )
    states = states.double().cpu()
    variances, directions = torch.linalg.eigh(states.T.cov())
    variances, directions = variances.flip(0)[:dim], directions.flip(1)[:, :dim]
    directions = directions * directions.gather(0, directions.abs().argmax(0, keepdim=True)).sign()
    if whiten:  # the floor keeps a direction that holds only rounding error from being blown up
        directions = directions * variances.clamp(min=1e-6 * variances[0]).rsqrt()
    return Projection(states.mean(0).float(), directions.float().contiguous())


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


def align(tokens: Tensor, attention_mask: Tensor | None, ours: Tokenizer, theirs: Tokenizer) -> tuple[Tensor, ...]:
    """The same text in the encoder's tokens [B, M], which of them are real [B, M], and their weights [B, L, M].

    A token gets the mean of the encoder's tokens that share characters with it, weighted by how many.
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
    return their_ids.masked_fill(~real, theirs.pad_id), real, weights / weights.sum(-1, keepdim=True)


def encodes_in_bf16(device: torch.device) -> bool:
    """A CPU keeps float32, so that its latents and their caches do not depend on its make."""
    return device.type == "cuda" and has_bf16(device)


def load_embedder(name: str, revision: str | None = None, fix: str = "") -> Any:
    """A sentence-transformers model, or a plain one whose token states are averaged."""
    from sentence_transformers import SentenceTransformer

    options = {"dtype": torch.float32, **without_hub_code()}
    with explained(f"The encoder {name!r} could not be loaded", f"Check the name and the connection{fix}."):
        return SentenceTransformer(name, revision=revision, device="cpu", model_kwargs=options)


def _load(name: str, revision: str | None) -> Any:
    """The transformer inside: we want token states, not their pool."""
    fix = (
        ", or point encoder.name at a folder that holds a copy (to resume a run, also give its output_dir). "
        "A new run can use encoder=counted, which needs no download"
    )
    model = load_embedder(name, revision, fix).transformers_model
    require(model is not None, f"The encoder {name!r} holds no transformer, so it has no token states. Choose another.")
    return model.eval().requires_grad_(False)


@register("encoder", "contextual")
class ContextualEncoder(Encoder):
    """Layer 0 is the embedding, and the last layer is after the model's final norm.

    It starts with the first dimensions, which suit encoders that were trained to be cut short, as Qwen3-Embedding was.
    """

    def __init__(self, name: str, revision: str | None, layer: int, dim: int, tokenizer: Tokenizer) -> None:
        self.revision = hub_commit(name, revision) or revision
        self.model = _load(name, self.revision)
        config = self.model.config
        depth, width = config.num_hidden_layers, config.hidden_size
        require(
            -depth - 1 <= layer <= depth,
            f"encoder.layer is {layer}, but {name} has layers 0 to {depth}. Use one of those, or -1 for the last.",
        )
        require(dim <= width, f"encoder.dim is {dim}, but {name} is only {width} wide. Lower it.")
        self.name, self.layer, self.dim, self.is_last = name, layer % (depth + 1), dim, layer in (-1, depth)
        # The pooler is unused, and left at random values by checkpoints that lack one.
        self.weights = digest(value for key, value in self.model.named_parameters() if not key.startswith("pooler."))
        self.projection = Projection(torch.zeros(width), torch.eye(width, dim))
        self.tokenizer, self._separators = tokenizer, load_separators(name, self.revision)
        self.table_size = self.model.get_input_embeddings().num_embeddings
        shared = (own for own in self._separators if own.fingerprint == tokenizer.fingerprint)
        self._read_with(next(shared, self._separators.appended))
        # RoBERTa's positions start after its padding index.
        first = getattr(getattr(self.model, "embeddings", None), "padding_idx", None)
        self.window = getattr(config, "max_position_embeddings", 2**30) - (0 if first is None else first + 1)
        for module in self.model.modules():
            if isinstance(module, nn.ModuleList) and len(module) == depth:
                del module[self.layer + 1 :]  # one more than needed: the last state alone gets the final norm
                break

    @classmethod
    def build(cls, setup: EncoderSetup) -> "ContextualEncoder":
        settings = setup.settings
        encoder = cls(str(settings.name), settings.revision, settings.layer, settings.dim, setup.tokenizer)
        if settings.projection == "truncate":
            return encoder
        batch = setup.sample(max(1, FITTING_TOKENS // setup.seq_len))

        def fit() -> Projection:
            encoder.to(setup.device)
            parts = batch.to(setup.device).split(max(1, READ_TOKENS // setup.seq_len))
            states = torch.cat([encoder.states(part.tokens, part.attention_mask)[part.real] for part in parts])
            return principal_components(states, settings.dim, settings.projection == "whiten")

        encoder.projection = Projection(*setup.fitted([encoder.key, settings.projection, batch.tokens.tolist()], fit))
        return encoder

    @classmethod
    def restore(cls, state: dict[str, Any], tokenizer: Tokenizer) -> "ContextualEncoder":
        name, revision, layer = state["name"], state["revision"], state["layer"]
        if state["weights"] is None:  # an imported model, which recorded no hash and cut its targets short
            return cls(name, revision, layer, state["dim"], tokenizer)
        encoder = cls(name, revision, layer, state["matrix"].shape[1], tokenizer)
        wanted = state.get("tokenizer", encoder._separators.declared.fingerprint)  # the first release stored none
        matching = [own for own in encoder._separators if own.fingerprint == wanted]
        require(
            encoder.weights == state["weights"] and matching,
            f"The encoder {name!r} has {'other weights' if matching else 'another tokenizer'} than the one that this "
            "checkpoint was trained with.\nPoint encoder.name at a copy of the original. To resume a run, also give "
            "its output_dir, and encoder.revision if the original is an earlier commit on the hub.",
        )
        encoder._read_with(matching[0])
        encoder.projection = Projection(state["mean"], state["matrix"])
        return encoder

    def _read_with(self, own: Tokenizer) -> None:
        self.own_tokenizer, declared = own, self._separators.declared
        self.shares_tokenizer = self.tokenizer.fingerprint == own.fingerprint
        self.pad_id = declared.pad_id if self.shares_tokenizer and declared.pad_id != declared.eos_id else None
        self.reads_masks = self.shares_tokenizer and self.tokenizer.mask_id < self.table_size

    @property
    def key(self) -> str:
        tokenizers = (self.tokenizer.fingerprint, self.own_tokenizer.fingerprint)
        return fingerprint(self.weights, self.layer, digest(self.projection), tokenizers)

    def _read(self, tokens: Tensor, real: Tensor | None) -> Tensor:
        """[B, L, width]. A sequence longer than the encoder's window is read in parts."""
        tokens = tokens.masked_fill(tokens >= self.table_size, 0)  # an end token that we had to add ourselves
        parts = []
        for start in range(0, tokens.shape[1], self.window):
            part = slice(start, start + self.window)
            mask = None if real is None else real[:, part].long()
            output = self.model(tokens[:, part], attention_mask=mask, output_hidden_states=not self.is_last)
            parts.append(output.last_hidden_state if self.is_last else output.hidden_states[self.layer])
        states = torch.cat(parts, 1).float()
        return states if real is None else states.masked_fill(~real[..., None], 0)

    @torch.no_grad()
    def states(self, tokens: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """[B, L, width] in float32, before the projection."""
        with torch.autocast(tokens.device.type, enabled=False):
            if self.shares_tokenizer:
                return self._read(tokens, attention_mask)
            theirs, real, weights = align(tokens, attention_mask, self.tokenizer, self.own_tokenizer)
            return weights @ self._read(theirs, real)

    def __call__(self, tokens: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        with torch.autocast(tokens.device.type, enabled=False):
            latents = standardise(self.projection(self.states(tokens, attention_mask)))
        return latents.half().float()  # the cache's precision, so that using the cache changes nothing

    def to(self, device: torch.device) -> None:
        self.model.to(device)
        if encodes_in_bf16(device):
            for parameter in self.model.parameters():  # buffers, such as rotary frequencies, keep their precision
                parameter.data = parameter.data.bfloat16()
        self.projection = Projection(*(tensor.to(device) for tensor in self.projection))

    def state(self) -> dict[str, Any]:
        mean, matrix = (tensor.cpu() for tensor in self.projection)
        identity = {"name": self.name, "revision": self.revision, "layer": self.layer, "weights": self.weights}
        return {**identity, "tokenizer": self.own_tokenizer.fingerprint, "mean": mean, "matrix": matrix}
