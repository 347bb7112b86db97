"""How close samples are to real text: a judge's perplexity, n-gram divergence, MAUVE, copying and non-words."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any, Literal

import numpy as np
import torch
from scipy.spatial.distance import jensenshannon

from ccdd.common.errors import UserError, require
from ccdd.data.sources.build import make_source
from ccdd.data.store import BLOCK_TOKENS, Split
from ccdd.data.tokenizers.tokenizer import Tokenizer
from ccdd.evaluation.job import Job
from ccdd.evaluation.quality import Estimate, jackknife, jackknife_groups, ratio
from ccdd.formats.checkpoint import locate
from ccdd.formats.loading import open_model
from ccdd.models.held_out import answer_tokens, spread
from ccdd.models.location import Loading
from ccdd.models.model import Model
from ccdd.models.scoring import Continuation, continuation_nats, longest_text, token_states

WINDOW = 1024  # at most, with the start token
PASS_TOKENS = 4096
Tokens = Sequence[int] | np.ndarray
_FACTOR = np.uint64(0x9E3779B97F4A7C15)
REFERENCE_TOKENS = 2**20
COPIED_BYTES = 50  # by default, a run of tokens counts as copied from about this much text
WORD_LENGTH = 30  # text whose words are longer than this on average is not written with spaces
Texts = Sequence[list[int]]


class Judge:
    """The outside causal model that scores samples for `gen_ppl`, and embeds them for MAUVE."""

    def __init__(self, name: str, device: torch.device) -> None:
        fix = "Set task.judge to a causal language model's hub id or folder, or to null to go without gen_ppl."
        try:
            self.model = open_model(locate(name), Loading(device, precision="32-true"), chat=False)
        except UserError as error:
            raise UserError(f"{error}\n{fix}") from error
        spec = self.model.spec
        require(spec.name == "causal", f"The judge {name!r} is not a causal model of transformers. {fix}")
        self.start, self.window = spec.framing.prefix(first_is_given=False), min(spec.seq_len, WINDOW)

    def features(self, texts: Sequence[str]) -> np.ndarray:
        """[texts, width]: as in MAUVE, the last layer's state at the last token that fits the window."""
        tokenizer, limit = self.model.spec.tokenizer, min(longest_text(self.model.spec), WINDOW)
        tokens = [tokenizer.encode(text)[:limit] or [tokenizer.eos_id] for text in texts]
        states = token_states(self.model, tokens, [-1], batch_size=PASS_TOKENS // max(map(len, tokens)))
        last = {place: own[0, -1].clone() for place, own in states}
        return torch.stack([last[place] for place in range(len(texts))]).numpy()

    def score(self, texts: Sequence[str], prompts: Sequence[str]) -> list[tuple[float, int]]:
        """Each text's nats and its number of the judge's tokens, without those of the prompt that it begins with.

        A start token comes first, so every token is scored. A text longer than the judge's window is read in windows
        that overlap by half.
        """
        windows, owners = [], []
        for number, (text, prompt) in enumerate(zip(texts, prompts, strict=True)):
            ids, offsets = self.model.spec.tokenizer.encode_with_offsets(text)
            ids, done = self.start + ids, len(self.start) + sum(end <= len(prompt) for _, end in offsets if prompt)
            while done < len(ids):
                begin = max(0, min(done - self.window // 2, len(ids) - self.window))
                windows.append(Continuation(ids[begin:done], ids[done : begin + self.window], []))
                owners.append(number)
                done = begin + self.window
        rows = PASS_TOKENS // max((len(one.context + one.wanted) for one in windows), default=1)
        nats, counts = continuation_nats(self.model, windows, 1, 0, rows), [len(one.wanted) for one in windows]
        totals = (np.bincount(np.array(owners, int), values, len(texts)).tolist() for values in (nats, counts))
        return [(float(total), int(count)) for total, count in zip(*totals, strict=True)]


def ngram_keys(tokens: Tokens, n: int) -> np.ndarray:
    """[..., L] → [..., L − n + 1]: a 64-bit hash of each run of `n` tokens."""
    ids = np.asarray(tokens, dtype=np.uint64)
    keys = np.zeros((*ids.shape[:-1], max(ids.shape[-1] - n + 1, 0)), np.uint64)
    for offset in range(n):
        keys += ids[..., offset : offset + keys.shape[-1]]
        keys *= _FACTOR
    return keys


def _find(sorted_keys: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each key stands in `sorted_keys`, which is not empty, and whether it is really there."""
    places = np.searchsorted(sorted_keys, keys).clip(max=len(sorted_keys) - 1)
    return places, sorted_keys[places] == keys


class NgramFrequencies:
    """Those of some reference texts. No n-gram spans two texts."""

    def __init__(self, texts: Sequence[Tokens], n: int) -> None:
        self.n = n
        self.keys, self.counts = np.unique(np.concatenate([ngram_keys(text, n) for text in texts]), return_counts=True)

    def _with_each_group_left_out(self, texts: Sequence[Tokens], groups: int) -> list[float]:
        """The divergence of all the texts, and then without each group of them."""
        parts = [np.concatenate([ngram_keys(text, self.n) for text in texts[group::groups]]) for group in range(groups)]
        keys, counts = np.unique(np.concatenate(parts), return_counts=True)
        places, known = _find(self.keys, keys)
        theirs = self.counts[places] * known
        theirs = np.append(theirs, self.counts.sum() - theirs.sum())  # the n-grams that no text has count as one

        def bits(ours: np.ndarray) -> float:
            if not ours.any():  # texts too short to hold an n-gram share none with the reference
                return 1.0
            return float(np.nan_to_num(jensenshannon(np.append(ours, 0), theirs, base=2)) ** 2)

        held = (np.bincount(np.searchsorted(keys, part), minlength=len(keys)) for part in parts)
        return [bits(counts), *(bits(counts - own) for own in held)]

    def divergence(self, seeds: Sequence[Sequence[Tokens]]) -> Estimate:
        """The Jensen-Shannon divergence of one seed's texts from the reference, in bits, averaged over the seeds."""
        if not len(self.keys):
            return Estimate(math.nan, None)
        figures = [self._with_each_group_left_out(texts, jackknife_groups(seeds)) for texts in seeds]
        return jackknife([own[0] for own in figures], [own[1:] for own in figures])


def split_ngram_keys(split: Split, n: int) -> Iterator[np.ndarray]:
    """Of all the split's runs of `n` tokens, a block at a time. In packed text a run may go on into the next row."""
    step, packed = max(1, BLOCK_TOKENS // split.seq_len), split.info["layout"] == "packed"
    overlap = -(-n // split.seq_len) if packed else 0
    for start in range(0, len(split), step):
        batch = split.batch(np.arange(start, min(start + step + overlap, len(split))))
        yield ngram_keys((batch.tokens[batch.real] if packed else batch.tokens).numpy(), n).ravel()


def copied_tokens(texts: Sequence[Tokens], corpus_keys: Iterable[np.ndarray], n: int) -> list[int]:
    """How many of each text's tokens lie in a run of `n` that the corpus has. The corpus is read once."""
    runs = [ngram_keys(text, n) for text in texts]
    wanted = np.unique(np.concatenate(runs))
    found = np.zeros(len(wanted), bool)
    for keys in corpus_keys if len(wanted) else ():
        places, there = _find(wanted, np.sort(keys))  # in order, the search stays in the cache
        found[places[there]] = True
    starts = (found[np.searchsorted(wanted, keys)] for keys in runs)
    return [int(np.convolve(own, np.ones(n, bool)).sum()) if own.any() else 0 for own in starts]


class Reference:
    """Held-out rows in two parts that share none: `real` stands in for samples, and both are compared with `rest`.

    These figures depend on the number of texts, so each is taken from `size` of them.
    """

    def __init__(self, split: Split, tokenizer: Tokenizer, count: int, judge: Any = None) -> None:
        """`judge` is a function that gives the `Judge`. Samples take their prompts from `rows`, which `real` holds."""
        self.tokenizer, self.judge, self.size = tokenizer, judge, min(count, len(split) // 2)
        rows = spread(len(split), self.size + max(self.size, REFERENCE_TOKENS // split.seq_len))
        own = spread(len(rows), self.size)
        self.rows = rows[own] if self.size else rows
        self.real, self.rest = (answer_tokens(split, tokenizer, part) for part in (rows[own], np.delete(rows, own)))
        self.frequencies = [NgramFrequencies(self.rest, n) for n in (1, 2, 3, 4)] if self.size else []

    @cached_property
    def bytes_per_token(self) -> float:
        texts = [self.rest[row] for row in spread(len(self.rest), 64)]
        return max(sum(len(self.tokenizer.decode(text).encode()) for text in texts) / max(sum(map(len, texts)), 1), 1)

    @property
    def shown_order(self) -> int:
        """The n of the table and the plot: bigrams of subwords say about as much as 4-grams of characters."""
        return 4 if self.bytes_per_token < 1.5 else 2

    @property
    def copy_length(self) -> int:
        """Where most texts are shorter than `COPIED_BYTES`, the median text's length."""
        return max(1, min(math.ceil(COPIED_BYTES / self.bytes_per_token), int(np.median(list(map(len, self.rest))))))

    def divergences(self, seeds: Sequence[Texts]) -> dict[str, Estimate]:
        return {f"js_{own.n}": own.divergence([texts[: self.size] for texts in seeds]) for own in self.frequencies}

    @cached_property
    def _rest_features(self) -> np.ndarray:
        return self.judge().features(
            [self.tokenizer.decode(self.rest[row]) for row in spread(len(self.rest), self.size)]
        )

    def mauve(self, texts: Texts) -> float:
        from mauve import compute_mauve

        require(self.size >= 10, f"MAUVE has only {self.size} texts. Raise num_samples, or hold out more text.")
        features = self.judge().features([self.tokenizer.decode(text) for text in texts[: self.size]])
        return float(compute_mauve(p_features=self._rest_features, q_features=features).mauve)


def training_split(job: Job, model: Model, wanted: bool | Literal["auto"]) -> Split | None:
    """The text that samples may copy. `auto` leaves out what might take a download or hours to prepare."""
    settings = model.config.get("data")
    require(settings or wanted is not True, f"{model.path} records no training text. Leave out task.copied=true.")
    if not settings or not wanted:
        return None
    try:
        source = make_source(settings)
        if wanted == "auto" and (source.streaming or any(one.kind == "hub" for one in source.sources)):
            return None
        split, has_changed = job.training_text(model, model.config)
        require(not has_changed, "The text has changed since training.")
        return split
    except UserError as error:
        if wanted is True:
            raise UserError(f"{error}\nThat is the checkpoint's training text. Leave out task.copied=true.") from error
        model.warn(f"The training text of {model.path} is gone or changed, so copied and non_words are left out.")
        return None


def copied_shares(cells: Sequence[Texts], training: Split, length: int) -> list[Estimate]:
    """For each cell, the share of its tokens that lie in a run of `length` from the training text."""
    counts = iter(copied_tokens([text for cell in cells for text in cell], split_ngram_keys(training, length), length))
    return [ratio([next(counts) for _ in cell], [len(text) for text in cell]) for cell in cells]


def words_of(split: Split, tokenizer: Tokenizer) -> set[str]:
    """Decoding is slow, so the tokens are cut before whitespace, and each different stretch is decoded once."""
    opens = cache(lambda token: tokenizer.pieces([token, token])[1][:1].isspace())
    step, stretches, last = max(1, BLOCK_TOKENS // split.seq_len), set(), b""
    for start in range(0, len(split), step):
        batch = split.batch(np.arange(start, min(start + step, len(split))))
        tokens, real = batch.tokens.numpy(), batch.real.numpy()
        cuts = np.isin(tokens, list(filter(opens, np.bincount(tokens.ravel()).nonzero()[0].tolist())))
        if split.info["layout"] != "packed":  # a prompt and its answer are texts of their own
            cuts |= np.diff(batch.scored.numpy(), prepend=False)
        marked = np.insert(tokens[real], np.flatnonzero(cuts[real]), -1).astype("<i4")
        *whole, last = (last + marked.tobytes()).split(b"\xff" * 4)
        stretches.update(whole)
    return {word for own in stretches | {last} for word in tokenizer.decode(np.frombuffer(own, "<i4")).split()}


def non_word_shares(cells: Sequence[Texts], training: Split, tokenizer: Tokenizer) -> list[Estimate]:
    """For each cell, the share of its words that the training text lacks. A row may cut a text's first and last.

    The first cell is real text. If that has no spaces between words, there are no figures.
    """
    words = [[tokenizer.decode(text).split()[1:-1] for text in cell] for cell in cells]
    lengths = [len(word) for text in words[0] for word in text]
    if not lengths or np.mean(lengths) > WORD_LENGTH:
        return []
    known = words_of(training, tokenizer)
    return [ratio([sum(word not in known for word in text) for text in cell], list(map(len, cell))) for cell in words]
