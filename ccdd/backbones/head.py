"""The vocabulary head. With 151,670 tokens it outweighs the blocks, so it only ever sees a chunk of positions."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ccdd.diffusion.denoiser import Criterion

# Logits held at once. A GPU wants large products; on a CPU a chunk should not outgrow the weights by much.
CHUNK_ELEMENTS = {"cuda": 2**28, "cpu": 2**22}
MIN_CHUNK_ROWS = 256
ALIGNMENT = 64  # matrix kernels are slow on a vocabulary that is not a multiple of this

# (logits [n, V], which it may overwrite; their rows) → the summed loss, and its gradient in the logits
LossAndGradient = Callable[[Tensor, slice], tuple[Tensor, Tensor]]


def aligned(vocab_size: int) -> int:
    return -(-vocab_size // ALIGNMENT) * ALIGNMENT


def chunk_rows(columns: int, device_type: str) -> int:
    return max(1, CHUNK_ELEMENTS[device_type] // columns // MIN_CHUNK_ROWS) * MIN_CHUNK_ROWS


def chunks(hidden: Tensor, columns: int) -> Iterator[slice]:
    size = chunk_rows(columns, hidden.device.type)
    return (slice(start, start + size) for start in range(0, len(hidden), size))


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients during the forward pass, so logits are neither kept nor computed twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, loss_and_gradient: LossAndGradient) -> Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        total, d_hidden, d_bias = weight.new_zeros(()), torch.empty_like(hidden), torch.zeros_like(bias)
        d_weight = torch.empty_like(weight) if len(hidden) and dtype == weight.dtype else torch.zeros_like(weight)
        with torch.autocast(device, enabled=False):
            inputs, matrix, offset = hidden.to(dtype), weight.to(dtype), bias.to(dtype)
            for rows in chunks(hidden, len(weight)):
                loss, d_logits = loss_and_gradient(F.linear(inputs[rows], matrix, offset), rows)
                total += loss
                d_bias += d_logits.sum(0, dtype=bias.dtype)
                d_logits = d_logits.to(dtype)
                d_hidden[rows] = d_logits @ matrix
                if dtype == weight.dtype:
                    d_weight.addmm_(d_logits.T, inputs[rows], beta=rows.start > 0)
                else:
                    d_weight += d_logits.T @ inputs[rows]
                del d_logits  # before the next chunk is made
        ctx.gradients = d_hidden, d_weight, d_bias
        return total

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # handed over, so that autograd need not copy them
        return *(gradient.mul_(d_total) for gradient in gradients), None


def _precise(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _cross_entropy_in_place(logits: Tensor, target: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """`target` and `weight` are [n, 1]. The gradient is weight · (softmax − one-hot)."""
    logits = _precise(logits)
    weight = weight.to(logits.dtype)
    logits -= logits.amax(1, keepdim=True)
    at_target = logits.gather(1, target)
    mass = logits.exp_().sum(1, keepdim=True)
    return (weight * (mass.log() - at_target)).sum(), logits.mul_(weight / mass).scatter_add_(1, target, -weight)


def _cross_entropy_to_fuse(logits: Tensor, target: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The same, in a form that compiles to one kernel, which reads and writes the logits' own precision."""
    precise = _precise(logits)
    total = precise.logsumexp(1, keepdim=True)
    one_hot = torch.arange(logits.shape[1], device=logits.device) == target
    gradient = weight * ((precise - total).exp() - one_hot.to(precise.dtype))
    return (weight * (total - precise.gather(1, target))).sum(), gradient.to(logits.dtype)


class VocabularyHead(nn.Module):
    """Implements `ccdd.diffusion.denoiser.TrainableHead`. The mask id and the alignment columns are never predicted."""

    banned: Tensor

    def __init__(self, width: int, vocab_size: int, mask_id: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(aligned(vocab_size), width))
        self.bias = nn.Parameter(torch.zeros(aligned(vocab_size)))
        ids = torch.arange(aligned(vocab_size), device="cpu")  # also where the weights are made without storage
        self.register_buffer("banned", (ids == mask_id) | (ids >= vocab_size), persistent=False)
        self.kernel: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]] = _cross_entropy_in_place

    def fuse(self, **options: Any) -> None:
        """Compile the cross-entropy, once for any number of rows."""
        compiled = torch.compile(_cross_entropy_to_fuse, fullgraph=True, **options)

        def kernel(*inputs: Tensor) -> tuple[Tensor, Tensor]:
            inputs = tuple(
                tensor.detach() for tensor in inputs
            )  # or the compiler would also watch what they are views of
            for tensor in inputs:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
            return compiled(*inputs)

        self.kernel = kernel

    @torch.no_grad()
    def start_at_unigram(self, tokens: Tensor) -> None:
        """Predict the frequencies of `tokens` [N]. Unseen tokens share about the chance of meeting a new one."""
        counts = tokens.bincount(minlength=len(self.bias))
        logs = (counts + counts.count_nonzero() / (~self.banned).sum()).log()
        self.bias.copy_(logs - logs.mean())

    def _offset(self) -> Tensor:
        return self.bias.masked_fill(self.banned, -torch.inf)

    def logits(self, hidden: Tensor) -> Iterator[tuple[slice, Tensor]]:
        if not len(hidden):  # no pass has run, so sharded weights may not have been gathered
            return
        offset = self._offset()
        for rows in chunks(hidden, len(offset)):
            with torch.autocast(hidden.device.type, enabled=False):  # scores and draws deserve float32
                logits = F.linear(hidden[rows].to(offset.dtype), self.weight, offset)
            yield rows, logits

    def cross_entropy(self, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        def loss_and_gradient(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            return self.kernel(logits, targets[rows, None], weights[rows, None])

        return _ChunkedLoss.apply(hidden, self.weight, self._offset(), loss_and_gradient)

    def weighted_loss(self, hidden: Tensor, criterion: Criterion, weights: Tensor) -> Tensor:
        def loss_and_gradient(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            with torch.enable_grad():
                logits = _precise(logits).requires_grad_()
                loss = (criterion(logits, rows) * weights[rows]).sum()
            return loss.detach(), torch.autograd.grad(loss, logits)[0]

        return _ChunkedLoss.apply(hidden, self.weight, self._offset(), loss_and_gradient)
