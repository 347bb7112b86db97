"""Post-training on a sampler's own passes: the policy gradient of its exact path, with a group for each prompt.

The path is drawn without a gradient and rewarded. It is then followed again with one, a pass at a time, so memory does
not grow with the passes. A group shares the latent's noise, so its rewards differ by the tokens' draws alone.
What one pass hands to the next (a latent, a memory) counts as given.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ccdd.common.errors import require
from ccdd.diffusion.clean import CleanBatch
from ccdd.diffusion.denoiser import Denoised, Inputs
from ccdd.diffusion.noise import Noise
from ccdd.diffusion.settings import RewardOptions
from ccdd.methods.base import Method, Wrapper
from ccdd.methods.objective import Loss, Losses
from ccdd.methods.paths import choice_nats, template_of, up_to_end
from ccdd.sampling.settings import Sampler
from ccdd.sampling.state import Choice, Template

# (rows of the data, the tokens [B, L] sampled for their prompts) → rewards [B] in float64, NaN where none applies
Judge = Callable[[CleanBatch, Tensor], Tensor]
# Added to a group's standard deviation. A critic that rejects a whole group still ranks it, at random, and a model that
# followed those ranks at full strength would drift into nonsense.
CRITIC_SPREAD = 0.03


def _copy_of(network: nn.Module) -> Any:
    """It shares the weights of a frozen base."""
    return copy.deepcopy(network, {id(weight): weight for weight in network.parameters() if not weight.requires_grad})


class Critic(nn.Module):
    """The starting network with a linear read-out, which learns to tell training text from samples."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network, self.readout = _copy_of(network), nn.Linear(network.head.weight.shape[1], 1)
        nn.init.zeros_(self.readout.weight)

    def forward(self, tokens: Tensor, rows: CleanBatch) -> Tensor:
        """[B]: the log-odds that each row is real."""
        clock = torch.zeros(len(tokens), device=tokens.device)
        hidden = self.network(Inputs(tokens, None, clock, clock, rows.attention_mask)).hidden
        odds = self.readout(hidden[..., : self.readout.in_features])[..., 0].float()
        return (odds * rows.scored).sum(1) / rows.scored.sum(1).clamp(min=1)


def _centred(groups: Tensor) -> Tensor:
    """[groups, size], less each group's mean, and 0 at NaN. Equal values give exactly 0, however a mean rounds."""
    largest = groups.nan_to_num(-torch.inf).amax(1, keepdim=True)
    gaps = (groups - largest).masked_fill(torch.isclose(groups, largest, rtol=1e-12, atol=0), 0)
    return (gaps - gaps.nanmean(1, keepdim=True)).nan_to_num(0)


def advantages_of(groups: Tensor, floor: float = 0.0) -> Tensor:
    """Rewards [groups, size], standardised within each group. Differences that are small beside `floor` stay small.

    A sample without a reward (NaN) takes no part.
    """
    centred, others = _centred(groups), (~groups.isnan()).sum(1, keepdim=True) - 1
    return centred / ((centred.square().sum(1, keepdim=True) / others.clamp(min=1)).sqrt() + floor + 1e-6)


def _is_new(tokens: Tensor, shown: Tensor) -> Tensor:
    """[B] bool: whether no earlier row has the same tokens at its `shown` [B, L] positions."""
    texts = tokens.masked_fill(~shown, -1).gather(1, (~shown).byte().argsort(dim=1, stable=True))
    return ~(texts[:, None] == texts).all(-1).tril(-1).any(1)


@contextmanager
def _counted_passes(networks: Sequence[nn.Module], tokens: int) -> Iterator[list[float]]:
    """Each pass that runs, as a share of a batch of so many tokens. Rows share passes and skip them."""
    passes: list[float] = []

    def count(network: nn.Module, inputs: Any, output: Denoised) -> None:
        passes.append(output.hidden.shape[:2].numel() / tokens / (1 if torch.is_grad_enabled() else 3))

    with ExitStack() as hooks:
        for network in networks:
            hooks.enter_context(network.register_forward_hook(count))
        yield passes


class Rewards(Wrapper):
    """Holds any method that removes masks. What it trains is still that method, and is stored as one."""

    options: RewardOptions

    def __init__(
        self, method: Method, network: nn.Module, sampler: Sampler, options: RewardOptions, ends: Sequence[int] = ()
    ) -> None:
        """`ends` are the tokens at which a sample stops."""
        super().__init__(method)
        require(
            method.removes_masks,
            "objective=rewards needs a model whose samples come from removing masks, such as mdlm, mdit or ar.",
        )
        self.options, self.sampler, self.ends = options, sampler, ends
        self.judge: Judge | None = None  # the weighted sum of the other rewards
        self.critic = Critic(network) if "critic" in options.weighted else None
        self._modules["start"] = _copy_of(network).requires_grad_(False)  # as an attribute, it would clash with start()

    @property
    def copies(self) -> list[Any]:
        """The starting network, and that of any critic."""
        return [self._modules["start"], *([self.critic.network] if self.critic else [])]

    @torch.no_grad()
    def begin(self, network: nn.Module) -> None:
        """Takes the weights that post-training starts from."""
        for copied in self.copies:
            copied.load_state_dict(network.state_dict())

    def loss(self, network: Any, batch: CleanBatch, noise: Noise) -> Losses:
        options, training, rows = self.options, network.training, len(batch.tokens)
        require(
            rows % options.group == 0,
            f"A pass has {rows} rows, which is no multiple of rewards.group={options.group}. Change that, batch_size "
            "or micro_batch_size.",
        )
        # Each group takes the prompt and the latent's noise of its first row.
        first = torch.arange(rows, device=batch.tokens.device) // options.group * options.group
        numbers = None if batch.rows is None else batch.rows[:: options.group].repeat_interleave(options.group)
        mask = None if batch.attention_mask is None else batch.attention_mask[first]
        prompts = CleanBatch(batch.tokens[first], batch.scored[first], mask, step=batch.step, rows=numbers)
        shared = replace(noise, normal_index=noise.index[first])

        with _counted_passes([network, *self.copies], batch.tokens.numel()) as passes:
            network.eval(), self.eval()
            tokens, path, distance = self._draw(network, prompts, shared)
            rewards, terms = self._reward(batch, prompts, tokens)
            floor = CRITIC_SPREAD * abs(options.weighted.get("critic", 0))
            advantages = advantages_of(rewards.view(-1, options.group), floor)
            advantages = (advantages - options.kl * _centred(distance.view(-1, options.group))).flatten().float()
            advantages = advantages * (self.critic is None or batch.step >= options.critic_head_start)
            policy, head_rows = self._policy_gradient(network, path, shared, advantages, batch)
            network.train(training)
            ordinary = self._ordinary_loss(network, batch, noise) if options.ordinary else Losses({})

        terms |= ordinary.terms
        # Devices exchange gradients in the last backward pass, so that one must reach every weight.
        weights = [*network.parameters(), *self.parameters(), *self.method.parameters()]
        every = torch.stack([weight.flatten()[0] for weight in weights if weight.requires_grad])
        terms["policy_loss"] = Loss(policy + 0 * every.sum())
        figures = {
            "reward": rewards.where(~rewards.isnan(), rewards.nanmean().nan_to_num(0, torch.inf)),
            "variety": _is_new(tokens, up_to_end(tokens, prompts.scored, self.ends)),
            "distance": distance,
        }
        sizes = batch.over_real(torch.ones_like(batch.tokens))
        terms |= {name: Loss((values * sizes).sum().float(), 0.0, "real") for name, values in figures.items()}
        head_rows += ordinary.head_rows + int(prompts.scored.sum()) // 3  # each was also drawn, without a gradient
        return Losses(terms, head_rows, ordinary.routing, sum(passes))

    def _ordinary_loss(self, network: Any, batch: CleanBatch, noise: Noise) -> Losses:
        """The method's own loss on the first row of each group, which stands for the whole group."""
        size, weight = self.options.group, self.options.ordinary
        # The loss of jumps would undo what the rewards teach them, and the bound reads no latent.
        batch = batch._replace(latents=None) if "jumps" in self.needs else batch
        parts: list[Any] = [part[::size] if isinstance(part, Tensor) else part for part in batch]
        rows = CleanBatch(*parts)._replace(step_rows=-(-batch.step_rows // size), head_rows=None, host=None)
        if (reencode := batch.reencode) is not None:  # it takes as many rows as the batch has
            rows = rows._replace(reencode=lambda tokens: reencode(tokens.repeat_interleave(size, 0))[::size])
        losses = self.method.loss(network, rows, replace(noise, index=noise.index[::size] // size))
        terms = {name: Loss(size * value, weight * own, over) for name, (value, own, over) in losses.terms.items()}
        routing = losses.routing and losses.routing._replace(load=size * losses.routing.load)
        return losses._replace(terms=terms, routing=routing)

    @torch.no_grad()
    def _draw(self, network: Any, prompts: CleanBatch, noise: Noise) -> tuple[Tensor, Template, Tensor]:
        """The samples [B, L], a template that replays their paths, and each path's log π − log π_start [B]."""
        template, start, path = template_of(self.method, network, prompts, self.sampler), self.copies[0], {}
        distance = torch.zeros(len(prompts.tokens), dtype=torch.float64, device=prompts.tokens.device)
        for state in self.method.sample(network, template, noise):
            if state.choice is not None:
                path[state.choice.key] = state.choice.draws
                distance -= choice_nats(network.head, state.choice)
        measured = 1 if self.options.kl else self.options.group  # for the log alone, one path of each group will do
        template = replace(template, replay=path, stopped=torch.arange(len(distance)).to(noise.index) % measured > 0)
        for choice in self.method.follow(start, template, noise):
            distance += choice_nats(start.head, choice)
        torch.clear_autocast_cache()  # weights cast under no_grad would be reused, and get no gradient
        return state.tokens, template, distance[::measured].repeat_interleave(measured)

    def _reward(self, batch: CleanBatch, prompts: CleanBatch, tokens: Tensor) -> tuple[Tensor, dict[str, Loss]]:
        """The rewards [B] of the samples `tokens`, and the loss of any critic."""
        rewards = torch.zeros_like(tokens[:, 0]).double() if self.judge is None else self.judge(prompts, tokens)
        if self.critic is None:
            return rewards, {}
        real = self.critic(self._shown(batch.tokens, batch), batch)
        sampled = self.critic(self._shown(tokens, prompts), prompts)
        loss = batch.over_real(torch.ones_like(tokens)) * (F.softplus(-real) + F.softplus(sampled))
        rewards = rewards.nan_to_num(0, torch.inf) + self.options.weighted["critic"] * sampled.detach().sigmoid()
        return rewards, {"critic_loss": Loss(loss.sum(), over="real")}

    def _shown(self, tokens: Tensor, rows: CleanBatch) -> Tensor:
        """[B, L] with one filling after each text's end, since no reader sees what was drawn there."""
        if not self.ends:
            return tokens
        return tokens.masked_fill(rows.scored & ~up_to_end(tokens, rows.scored, self.ends), self.ends[0])

    def _policy_gradient(
        self, network: Any, path: Template, noise: Noise, advantages: Tensor, batch: CleanBatch
    ) -> tuple[Tensor, int]:
        """Σ advantage · −log p(draws), and the head's rows. Each pass is backpropagated before the next one runs."""
        total, head_rows = advantages.new_zeros(()), 0
        for choice in self.method.follow(network, replace(path, stopped=advantages == 0, cached=False), noise):
            loss = _weighted_nats(network.head, choice, advantages)
            if batch.backward is not None and loss.requires_grad:
                batch.backward(loss)
                loss = loss.detach()
            total, head_rows = total + loss, head_rows + len(choice.hidden)
        return total, head_rows


def _weighted_nats(head: Any, choice: Choice, advantages: Tensor) -> Tensor:
    drawn = choice.draws.tokens[choice.places]

    def nats(logits: Tensor, rows: slice) -> Tensor:
        return F.cross_entropy(logits, drawn[rows], reduction="none")

    return head.weighted_loss(choice.hidden, nats, advantages[choice.places[0]])
