"""The vocabulary head. With 151,670 tokens it outweighs the blocks, so it only ever sees a chunk of positions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ccdd.diffusion.denoiser import Criterion

# Logits held at once. A GPU wants large products; on a CPU a chunk should not outgrow the weights by much.
CHUNK_ELEMENTS = {"cuda": 2**28, "cpu": 2**22}
MIN_CHUNK_ROWS = 256
GPU_LOSS_ROWS = 4608  # each further chunk adds to the whole weight gradient. This holds the masks of 8,192 tokens
SLAB_ELEMENTS = 2**19  # logits that each CPU thread takes at once between two products, so that they stay in its cache
SLAB_TOKENS = 2048  # rows of the weights that a CPU rounds to bf16 at once
SLAB_ROWS = 32  # with so many positions, rounding them afresh costs too little to keep a second copy of the weights
ALIGNMENT = 64  # matrix kernels are slow on a vocabulary that is not a multiple of this

# (their rows; logits [n, V] and any teachers', which it may overwrite) → the summed loss, and its gradient in the first
LossAndGradient = Callable[..., tuple[Tensor, Tensor]]


def aligned(vocab_size: int) -> int:
    return -(-vocab_size // ALIGNMENT) * ALIGNMENT


def chunk_rows(columns: int, device_type: str, least: int = 1) -> int:
    return max(1, max(least, CHUNK_ELEMENTS[device_type] // columns) // MIN_CHUNK_ROWS) * MIN_CHUNK_ROWS


def loss_rows(columns: int, width: int, device_type: str, itemsize: int = 4, predictions: int = 1) -> int:
    """A CPU takes at least the rows whose logits have half the bytes of the weights."""
    least = GPU_LOSS_ROWS if device_type == "cuda" else 2 * width // itemsize
    return chunk_rows(columns, device_type, least // predictions)


def chunks(hidden: Tensor, columns: int, size: int | None = None) -> Iterator[slice]:
    size = size or chunk_rows(columns, hidden.device.type)
    return (slice(start, start + size) for start in range(0, len(hidden), size))


def _in_slabs(
    loss_and_gradient: LossAndGradient, rows: slice, logits: Tensor, *taught: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradient comes in the precision of the logits, and on a CPU in their place."""
    if logits.is_cuda:
        loss, gradient = loss_and_gradient(rows, logits, *taught)
        return loss, gradient.to(logits.dtype)
    start, losses, size = rows.start, [], max(2, SLAB_ELEMENTS * torch.get_num_threads() // logits.shape[1])
    for slab, *others in zip(*(part.split(size) for part in (logits, *taught)), strict=True):
        loss, gradient = loss_and_gradient(slice(start, start := start + len(slab)), slab, *others)
        slab.copy_(gradient)
        losses.append(loss)
    return torch.stack(losses).sum(), logits


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    if total is None:
        return (left @ right).to(dtype)
    return total.addmm_(left, right) if left.dtype == dtype else total.add_(left @ right)


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients during the forward pass, so logits are never computed twice.

    Only the last chunk's weight gradient waits for the backward pass. With a single chunk, that spares a pass over it.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor,
        loss_and_gradient: LossAndGradient,
        teachers: Sequence[Tensor],
    ) -> Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        total, d_hidden, d_bias = weight.new_zeros(()), torch.empty_like(hidden), torch.zeros_like(bias)
        with torch.autocast(device, enabled=False):
            inputs, matrix, offset = hidden.to(dtype), weight.to(dtype), bias.to(dtype)
            d_weight, d_logits, last = None, inputs.new_empty(0, len(weight)), inputs[:0]
            size = loss_rows(len(weight), weight.shape[1], device, dtype.itemsize, 1 + len(teachers))
            for rows in chunks(hidden, len(weight), size):
                if len(last) and ctx.needs_input_grad[1]:
                    d_weight = _add_product(d_weight, d_logits.T, last, weight.dtype)
                del d_logits  # before the next chunk is made
                sources = (last := inputs[rows]), *(teacher[rows].to(dtype) for teacher in teachers)
                loss, d_logits = _in_slabs(loss_and_gradient, rows, *(F.linear(x, matrix, offset) for x in sources))
                total += loss
                d_bias += d_logits.sum(0)
                d_hidden[rows] = d_logits @ matrix
        ctx.kept = d_hidden, d_weight, d_bias, d_logits, last
        return total

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        (d_hidden, d_weight, d_bias, d_logits, last), ctx.kept = ctx.kept, None  # handed over, and so not copied
        if not ctx.needs_input_grad[1]:  # a frozen head
            return d_hidden.mul_(d_total), None, d_bias.mul_(d_total), None, None
        with torch.autocast(d_total.device.type, enabled=False):
            scaled = (last.to(d_bias.dtype) * d_total).to(last.dtype)
            d_weight = _add_product(
                None if d_weight is None else d_weight.mul_(d_total), d_logits.T, scaled, d_bias.dtype
            )
        return d_hidden.mul_(d_total), d_weight, d_bias.mul_(d_total), None, None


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
    logs = _precise(logits).log_softmax(1)  # on a GPU this reads them once, where `logsumexp` does twice
    one_hot = torch.arange(logits.shape[1], device=logits.device) == target
    gradient = weight * (logs.exp() - one_hot.to(logs.dtype))
    return -(weight * logs.gather(1, target)).sum(), gradient.to(logits.dtype)


def _divergence(logits: Tensor, first: Tensor, second: Tensor, share: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Σ weight · KL(share · first + (1 − share) · second ‖ own). The gradient is weight · (own − that mixture)."""
    target = _precise(second).softmax(1).lerp_(_precise(first).softmax(1), share)
    own, tiny = _precise(logits).softmax(1), torch.finfo(torch.float32).tiny
    ratio = (target + tiny).div_(own + tiny).log_()
    return (weight * ratio.mul_(target).sum(1, keepdim=True)).sum(), own.sub_(target).mul_(weight).to(logits.dtype)


def _compiled(function: LossAndGradient, **options: Any) -> LossAndGradient:
    """Once for any number of rows."""
    compiled = torch.compile(function, fullgraph=True, **options)

    def kernel(*inputs: Tensor) -> tuple[Tensor, Tensor]:
        inputs = tuple(tensor.detach() for tensor in inputs)  # or the compiler would also watch what they are views of
        for tensor in inputs:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(*inputs)

    return kernel


class VocabularyHead(nn.Module):
    """Implements `ccdd.diffusion.denoiser.TrainableHead`. The mask id and the alignment columns are never predicted."""

    banned: Tensor

    def __init__(self, width: int, vocab_size: int, mask_id: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(aligned(vocab_size), width))
        nn.init.constant_(self.weight, 0)
        self.bias = nn.Parameter(torch.zeros(aligned(vocab_size)))
        ids = torch.arange(aligned(vocab_size))
        self.register_buffer("banned", (ids == mask_id) | (ids >= vocab_size), persistent=False)
        self.kernels: Sequence[LossAndGradient] = _cross_entropy_in_place, _divergence

    def fuse(self, **options: Any) -> None:
        self.kernels = [_compiled(function, **options) for function in (_cross_entropy_to_fuse, _divergence)]

    def __getstate__(self) -> dict[str, Any]:
        """Like any module, a copy is uncompiled."""
        return super().__getstate__() | {"kernels": (_cross_entropy_in_place, _divergence)}

    @torch.no_grad()
    def start_at_unigram(self, tokens: Tensor) -> None:
        """Predict the frequencies of `tokens` [N]. Unseen tokens share about the chance of meeting a new one."""
        counts = tokens.bincount(minlength=len(self.bias))
        logs = (counts + counts.count_nonzero() / (~self.banned).sum()).log()
        self.bias.copy_(logs - logs.mean())

    def matrix(self) -> Tensor:
        return self.weight

    def offset(self) -> Tensor:
        return self.bias.masked_fill(self.banned, -torch.inf)

    def logits(self, hidden: Tensor, rounded: bool = False) -> Iterator[tuple[slice, Tensor]]:
        if not len(hidden):  # no pass has run, so sharded weights may not have been gathered
            return
        matrix, offset = self.matrix(), self.offset()
        # Autocast keeps its copy of a weight only if that has `requires_grad`. Any other is rounded in the CPU's cache.
        kept = matrix.requires_grad and len(hidden) < SLAB_ROWS
        in_slabs = rounded and hidden.is_cpu and torch.is_autocast_enabled("cpu") and not kept
        slabs = list(zip(matrix.split(SLAB_TOKENS), offset.split(SLAB_TOKENS), strict=True)) if in_slabs else []
        for rows in chunks(hidden, len(offset)):
            with nullcontext() if rounded else torch.autocast(hidden.device.type, enabled=False):
                part = hidden[rows].to(offset.dtype)
                logits = torch.cat([F.linear(part, *x) for x in slabs], 1) if slabs else F.linear(part, matrix, offset)
            yield rows, logits

    def chunked_loss(self, hidden: Tensor, loss_and_gradient: LossAndGradient) -> Tensor:
        return _ChunkedLoss.apply(hidden, self.matrix(), self.offset(), loss_and_gradient, ())

    def cross_entropy(self, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        def loss_and_gradient(rows: slice, logits: Tensor) -> tuple[Tensor, Tensor]:
            return self.kernels[0](logits, targets[rows, None], weights[rows, None])

        return self.chunked_loss(hidden, loss_and_gradient)

    def mixture_divergence(self, hidden: Tensor, teachers: Tensor, shares: Tensor, weights: Tensor) -> Tensor:
        """From the predictions of two `teachers` [2, N, D], of which the first has the `shares` [N]."""

        def loss_and_gradient(rows: slice, *logits: Tensor) -> tuple[Tensor, Tensor]:
            return self.kernels[1](*logits, shares[rows, None], weights[rows, None])

        return _ChunkedLoss.apply(hidden, self.matrix(), self.offset(), loss_and_gradient, teachers.unbind())

    def weighted_loss(self, hidden: Tensor, criterion: Criterion, weights: Tensor) -> Tensor:
        def loss_and_gradient(rows: slice, logits: Tensor) -> tuple[Tensor, Tensor]:
            with torch.enable_grad():
                logits = _precise(logits).detach().requires_grad_()
                loss = (criterion(logits, rows) * weights[rows]).sum()
            return loss.detach(), torch.autograd.grad(loss, logits)[0]

        return self.chunked_loss(hidden, loss_and_gradient)


class BorrowedHead(VocabularyHead):
    """A pretrained model's last linear layer, in float32. Only the mask is never predicted."""

    def __init__(self, layer: nn.Linear, mask_id: int, trained_id: int | None = None) -> None:
        """The row `trained_id` of a frozen layer gets an addition that trains."""
        super().__init__(0, 0, mask_id)
        for name in ("weight", "bias"):
            weight = getattr(layer, name)
            as_it_is = weight is None or weight.dtype == torch.float32  # which keeps it tied to the embedding
            self.register_parameter(name, weight if as_it_is else nn.Parameter(weight.float(), weight.requires_grad))
        self.banned, self.trained_id = torch.arange(layer.out_features) == mask_id, trained_id
        self.trained_row = None if trained_id is None else nn.Parameter(torch.zeros(layer.in_features))

    def matrix(self) -> Tensor:
        if self.trained_row is None or self.trained_id is None:
            return self.weight
        return self.weight.select_scatter(self.weight[self.trained_id] + self.trained_row, 0, self.trained_id)

    def offset(self) -> Tensor:
        bias = torch.zeros_like(self.banned, dtype=self.weight.dtype) if self.bias is None else self.bias
        return bias.masked_fill(self.banned, -torch.inf)

    def logits(self, hidden: Tensor, rounded: bool = False) -> Iterator[tuple[slice, Tensor]]:
        return super().logits(hidden)  # never rounded, for the reason below

    def chunked_loss(self, hidden: Tensor, loss_and_gradient: LossAndGradient) -> Tensor:
        """GPT-2's logits lie near −100, where bfloat16 steps by 0.5. Centring them changes no probability."""
        rounded = torch.is_autocast_enabled(hidden.device.type)
        matrix = self.matrix() - self.weight.detach().mean(0) if rounded else self.matrix()
        return _ChunkedLoss.apply(hidden, matrix, self.offset(), loss_and_gradient, ())
