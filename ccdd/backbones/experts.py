"""Routed MLP experts, and three ways to compute the same mixture."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ccdd.backbones.architecture import Architecture, Dispatch
from ccdd.backbones.layers import MLP
from ccdd.common.errors import require
from ccdd.diffusion.denoiser import Routing


def choose_dispatch(
    wanted: Dispatch | Literal["auto"], architecture: Architecture, device: torch.device, bf16: bool
) -> Dispatch:
    """`auto` groups on Hopper alone. Before it, torch's grouped product is itself a loop that waits for the device.

    On Blackwell that kernel is reported to give NaNs, and wrong gradients for an expert without tokens
    (pytorch/pytorch#172439 and #193633). `ccdd check` tests it on the device at hand.
    """
    can_group = bf16 and architecture.width % 8 == 0
    require(wanted != "grouped" or can_group, "experts=grouped needs bf16, and a width that is a multiple of 8.")
    if wanted != "auto":
        return wanted
    if device.type == "cuda" and can_group and torch.cuda.get_device_capability(device)[0] == 9:
        return "grouped"
    return "dense" if device.type == "cuda" and architecture.experts <= 2 * architecture.active_experts else "split"


class Experts(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, count = architecture.width, architecture.experts
        self.active, self.renormalised = architecture.active_experts, architecture.renormalised_routing
        self.router = nn.Linear(width, count, bias=False)
        self.experts = nn.ModuleList(MLP(architecture) for _ in range(count))
        self.dispatch: Dispatch = "split"

    def forward(self, states: Tensor, real: Tensor | None) -> tuple[Tensor, Routing]:
        with torch.autocast(states.device.type, enabled=False):
            shares = self.router(states.to(self.router.weight.dtype)).softmax(-1)  # [B, L, E]
        # An expert's weight is its probability as it stands. Renormalised over a single expert it would always be
        # 1, and the router would get no gradient.
        weights, choices = shares.topk(self.active, -1)
        if self.renormalised:
            weights = weights / weights.sum(-1, keepdim=True)
        if self.active == len(self.experts) or self.dispatch == "dense":
            outputs = torch.stack([expert(states) for expert in self.experts], -2)
            weights = torch.zeros_like(shares).scatter(-1, choices, weights)
        else:
            outputs = self._chosen(states, choices)
        return (outputs * weights[..., None]).sum(-2), self._routing(shares, choices, real)

    def _chosen(self, states: Tensor, choices: Tensor) -> Tensor:
        """[B, L, active, D]: each position through the experts that it chose."""
        owners, order = choices.flatten().sort(stable=True)
        members = owners[:, None] == torch.arange(len(self.experts), device=states.device)
        rows = states.flatten(0, 1).index_select(0, order // self.active)
        outputs = self._grouped(rows, members) if self.dispatch == "grouped" else self._split(rows, members)
        return outputs.index_select(0, order.argsort()).unflatten(0, choices.shape)

    @torch._disable_dynamo  # or it would be compiled again for new counts; the public decorator slows the import
    def _split(self, rows: Tensor, members: Tensor) -> Tensor:
        groups = rows.split(members.sum(0).tolist())
        return torch.cat([expert(group) for expert, group in zip(self.experts, groups, strict=True)])

    def _grouped(self, rows: Tensor, members: Tensor) -> Tensor:
        """`rows` [N, D] are sorted by expert, and `members` [N, E] says whose each is."""
        ends, experts = members.sum(0).cumsum(0).int(), [e for e in self.experts if isinstance(e, MLP)]

        def linear(inputs: Tensor, layers: list[nn.Linear]) -> Tensor:
            weights = torch.stack([layer.weight for layer in layers]).bfloat16()
            biases = torch.stack([layer.bias for layer in layers]).bfloat16()
            # A product picks each row's bias, since the gradient of an index would add up atomically in bfloat16.
            return F.grouped_mm(inputs.bfloat16(), weights.mT, offs=ends) + members.bfloat16() @ biases

        widened = experts[0].activation(linear(rows, [expert.up for expert in experts]))
        return linear(widened, [expert.down for expert in experts])

    def _routing(self, shares: Tensor, choices: Tensor, real: Tensor | None) -> Routing:
        """Switch Transformer's balancing loss, for each sequence alone, so that a batch can be split in any way."""
        present = torch.ones_like(shares[..., :1]) if real is None else real[..., None].to(shares.dtype)
        load = (torch.zeros_like(shares).scatter_(-1, choices, 1.0) * present).sum(1)
        positions = present.sum(1).clamp(min=1)
        imbalance = (load / (self.active * positions) * (shares * present).sum(1) / positions).sum(-1)
        return Routing(len(self.experts) * imbalance, load.sum(0, keepdim=True))
