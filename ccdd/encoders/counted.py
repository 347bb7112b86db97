"""A table of word vectors from the training text's own counts, as in latent semantic analysis."""

import numpy as np
import torch
from scipy import sparse

from ccdd.common.registry import register
from ccdd.encoders.base import EncoderSetup, LookupEncoder, digest, standardise

COUNTED_TOKENS = 2**19
SPAN = 64  # tokens of a row that count as one context
RANDOM_SHARE = 0.1  # keeps tokens apart that were never seen, or only together


def _association(tokens: np.ndarray, real: np.ndarray, vocab_size: int) -> sparse.coo_array:
    """[V, V]: the positive pointwise mutual information of two tokens sharing a context. The inputs are [B, L]."""
    rows, columns = real.nonzero()
    contexts = rows * tokens.shape[1] + columns // SPAN
    held = sparse.csr_array((np.ones(len(rows)), (contexts, tokens[real])), (tokens.size, vocab_size)).sign()
    pairs = (held.T @ held).tocoo()
    totals = pairs.sum(0)
    pairs.data = np.log(pairs.data * totals.sum() / (totals[pairs.row] * totals[pairs.col])).clip(min=0)
    return pairs


@register("encoder", "counted")
class CountedEncoder(LookupEncoder):
    """Tokens that occur together get similar vectors. It has no context, and needs no download."""

    @classmethod
    def build(cls, setup: EncoderSetup) -> LookupEncoder:
        size, dim = setup.tokenizer.vocab_size, setup.settings.dim
        batch = setup.sample(max(1, COUNTED_TOKENS // setup.seq_len))

        def fit() -> list[torch.Tensor]:
            from sklearn.utils.extmath import randomized_svd  # slow to import, and only a new run needs it

            matrix = _association(batch.tokens.numpy(), batch.real.numpy(), size)
            vectors = torch.from_numpy(randomized_svd(matrix, dim + 1, random_state=0)[0][:, 1:])  # 0 is frequency
            vectors = torch.nn.functional.pad(vectors.float(), (0, dim - vectors.shape[1]))
            vectors = torch.nn.functional.normalize(vectors - vectors[batch.tokens[batch.real]].mean(0)) * dim**0.5
            return [standardise(vectors + RANDOM_SHARE * cls.random(size, dim).table)]

        return cls(*setup.fitted(["counted", size, dim, digest([batch.tokens, batch.real])], fit))
