"""How close samples' n-grams are to real text's, and how much of a sample the training text holds."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from scipy.spatial.distance import jensenshannon

from ccdd.data.store import BLOCK_TOKENS, Split
from ccdd.evaluation.quality import Estimate, jackknife, jackknife_groups

Tokens = Sequence[int] | np.ndarray
_FACTOR = np.uint64(0x9E3779B97F4A7C15)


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
