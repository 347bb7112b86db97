"""Post-training on a sampler's own passes: the policy gradient of its exact path, with a group for each prompt.

The path is drawn without a gradient and rewarded. It is then followed again with one, a pass at a time, so memory does
not grow with the passes. A group shares the latent's noise, so its rewards differ by the tokens' draws alone.
What one pass hands to the next (a latent, a memory) counts as given.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ccdd.common.errors import require
from ccdd.diffusion.clean import Clean
from ccdd.diffusion.denoiser import Inputs
from ccdd.diffusion.noise import Noise
from ccdd.diffusion.settings import RewardOptions
from ccdd.methods.base import Method
from ccdd.methods.objective import Loss, Losses
from ccdd.methods.paths import pass_nats, template_of
from ccdd.sampling.reveal import Draws
from ccdd.sampling.settings import Sampler
from ccdd.sampling.state import Choice, Template

# (rows of the data, the tokens [B, L] that were sampled for their prompts) → rewards [B]
Judge = Callable[[Clean, Tensor], Tensor]


def _copy_of(network: nn.Module) -> Any:
    """It shares the weights of a frozen base."""
    return copy.deepcopy(network, {id(weight): weight for weight in network.parameters() if not weight.requires_grad})


class Critic(nn.Module):
    """The starting network with a linear read-out, which learns to tell training text from samples."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network, self.readout = _copy_of(network), nn.Linear(network.head.weight.shape[1], 1)
        nn.init.zeros_(self.readout.weight)

    def forward(self, tokens: Tensor, rows: Clean) -> Tensor:
        """[B]: the log-odds that each row is real."""
        clock = torch.zeros(len(tokens), device=tokens.device)
        hidden = self.network(Inputs(tokens, None, clock, clock, rows.attention_mask)).hidden
        odds = self.readout(hidden[..., : self.readout.in_features])[..., 0].float()
        return (odds * rows.scored).sum(1) / rows.scored.sum(1).clamp(min=1)


class Rewards(nn.Module):
    """Wraps any method that removes masks. What it trains is still that method, and is stored as one."""

    method: Method

    def __init__(self, method: Method, network: nn.Module, sampler: Sampler, options: RewardOptions) -> None:
        super().__init__()
        require(
            method.fills_masks and method.tokens.masks_only,
            "objective=rewards needs a model whose samples come from removing masks, such as mdlm or mdit.",
        )
        vars(self)["method"] = method  # its parameters are the module's
        self.options, self.sampler = options, sampler
        self.judge: Judge | None = None  # the weighted sum of the other rewards
        self.critic = Critic(network) if "critic" in options.weighted else None
        self.start = _copy_of(network).requires_grad_(False)

    @property
    def copies(self) -> list[Any]:
        return [self.start, *([self.critic.network] if self.critic else [])]

    @torch.no_grad()
    def begin(self, network: nn.Module) -> None:
        """Takes the weights that post-training starts from."""
        for copied in self.copies:
            copied.load_state_dict(network.state_dict())

    def losses(self, network: Any, batch: Clean, noise: Noise, step: int) -> Iterator[Losses]:
        """Each part must be backpropagated before the next is asked for.

        Rows share passes and skip them, so a part's `passes` are counted as they run.
        """
        passes = []

        def count(_: nn.Module, given: tuple[Inputs]) -> None:
            passes.append(given[0].tokens.numel() / batch.tokens.numel() / (1 if torch.is_grad_enabled() else 3))

        with ExitStack() as hooks:
            for counted in (network, *self.copies):
                hooks.enter_context(counted.register_forward_pre_hook(count))
            for part in self._parts(network, batch, noise, step):
                yield part._replace(passes=sum(passes))
                passes.clear()

    def _parts(self, network: Any, batch: Clean, noise: Noise, step: int) -> Iterator[Losses]:
        options, method, rows = self.options, self.method, len(batch.tokens)
        require(
            rows % options.group == 0,
            f"A pass has {rows} rows, which is no multiple of rewards.group={options.group}. Change that, batch_size "
            "or micro_batch_size.",
        )
        index = torch.arange(rows, device=batch.tokens.device)
        first = index // options.group * options.group
        prompts = Clean(*(part if part is None else part[first] for part in batch[:3]))  # type: ignore[arg-type]
        noise = replace(noise, normal_index=noise.index[first])
        template, training = template_of(method, network, prompts, self.sampler), network.training
        network.eval(), self.eval()
        with torch.no_grad():
            path: dict[Any, Draws] = {}
            nats = torch.zeros(rows, dtype=torch.float64, device=first.device)
            for state in method.sample(network, template, noise):
                path |= {} if state.choice is None else {state.choice.key: state.choice.draws}
                nats += pass_nats(network, [state])[0]
            template = replace(template, replay=path)
            unmeasured = (index != first) & (not options.kl)  # for the log alone, one path of each group will do
            followed = method.sample(self.start, replace(template, stopped=unmeasured), noise)
            distance = (pass_nats(self.start, followed).sum(0) - nats).float()  # log π − log π_start
            distance = distance.where(~unmeasured, distance[first])
        torch.clear_autocast_cache()  # weights cast under no_grad would be reused, and get no gradient

        rewards = torch.zeros_like(distance) if self.judge is None else self.judge(prompts, state.tokens)
        sizes, terms = batch.over_real(torch.ones_like(batch.tokens)), {}
        if self.critic is not None:
            real, sampled = self.critic(batch.tokens, batch), self.critic(state.tokens, prompts)
            terms["critic_loss"] = Loss(((F.softplus(-real) + F.softplus(sampled)) * sizes).sum(), over="real")
            rewards = rewards + options.weighted["critic"] * sampled.detach().sigmoid()
        repeats = (state.tokens[:, None] == state.tokens).all(-1).tril(-1).any(1)
        figures = {"reward": rewards, "variety": ~repeats, "distance": distance}
        terms |= {name: Loss((values * sizes).sum(), 0.0, "real") for name, values in figures.items()}

        groups, pull = rewards.view(-1, options.group), distance.view(-1, options.group)
        advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)
        advantages = (advantages - options.kl * (pull - pull.mean(1, keepdim=True))).flatten()
        advantages = advantages * (self.critic is None or step >= options.critic_head_start)
        template = replace(template, stopped=advantages == 0, cached=False)
        yield from self._policy_gradient(network, template, noise, advantages)
        network.train(training)
        if options.ordinary:
            ordinary = method.loss(network, batch, replace(noise, normal_index=None))
            yield ordinary._replace(
                terms={
                    name: term._replace(weight=term.weight * options.ordinary) for name, term in ordinary.terms.items()
                }
            )
        # Devices exchange gradients in the last backward pass, so that one must reach every weight.
        every = [
            weight.flatten()[0]
            for part in (network, self, method)
            for weight in part.parameters()
            if weight.requires_grad
        ]
        terms["policy_loss"] = Loss(0 * torch.stack(every).sum())
        yield Losses(terms, int(prompts.scored.sum()) // 3)  # the head drew each token once, without a gradient

    def _policy_gradient(self, network: Any, template: Template, noise: Noise, advantages: Tensor) -> Iterator[Losses]:
        """Σ advantage · −log p(draws), a pass at a time."""
        for state in self.method.sample(network, template, noise):
            if state.choice is not None and len(state.choice.hidden):
                loss = self._weighted_nats(network, state.choice, advantages)
                yield Losses({"policy_loss": Loss(loss)}, len(state.choice.hidden))

    def _weighted_nats(self, network: Any, choice: Choice, advantages: Tensor) -> Tensor:
        drawn = choice.draws.tokens[choice.places]

        def nats(logits: Tensor, rows: slice) -> Tensor:
            return F.cross_entropy(logits, drawn[rows], reduction="none")

        return network.head.weighted_loss(choice.hidden, nats, advantages[choice.places[0]])
