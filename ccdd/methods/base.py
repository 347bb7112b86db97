"""What a method is. docs/extending.md lists the fields of all that it is handed."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Set
from dataclasses import replace
from typing import Any, ClassVar, Literal, TypeVar

import torch
from torch import Tensor, nn

from ccdd.backbones.architecture import Ability, Architecture
from ccdd.common.errors import UserError, require
from ccdd.common.options import NoOptions
from ccdd.diffusion.clean import CleanBatch
from ccdd.diffusion.denoiser import Cache, Denoiser, Inputs, Trainable
from ccdd.diffusion.noise import Noise
from ccdd.diffusion.schedule import Schedule
from ccdd.diffusion.tokens import TokenProcess
from ccdd.methods.objective import Losses, Objective
from ccdd.sampling.reveal import RevealRule
from ccdd.sampling.rules import rule_class
from ccdd.sampling.settings import Sampler
from ccdd.sampling.state import Choice, State, Template

Part = TypeVar("Part")
Mark = Literal["exact", "bound", "leaks"]


class Method(nn.Module, ABC):
    """A diffusion process: its loss, its reverse step and its likelihoods.

    A subclass writes `loss`, `start` and `step`. Its parameters, and those of its schedule and its objective, are
    trained, averaged and stored with the network.

    Args:
        tokens: Has the `vocab_size` and the `mask_id`.
        schedule: The run's `ccdd.Schedule`.
        objective: The run's `ccdd.Objective`, which holds the options of the loss.
        options: An instance of `Options`, from `method.options`.

    Example:
        @ccdd.register("method", "mine")  # chosen by model=mine; examples/zipf_process.py is a whole one
        class Mine(ccdd.Method):
            def loss(self, network, batch, noise): ...
            def start(self, template, noise): ...
            def step(self, network, state, noise): ...
    """

    Options: ClassVar[Any] = NoOptions  # a dataclass of what `method.options` may set, held as `self.options`

    backbone: str = "dit"  # unless `model.backbone` names another
    needs: frozenset[Ability] = frozenset({"bidirectional", "no_latent"})
    figures: ClassVar[dict[str, Mark]] = {}  # what `likelihood` gives. The first picks the best checkpoint
    fills_masks: bool = False  # whether one pass predicts the masks in an otherwise clean text
    latent_options: Set[str] = frozenset()  # which of the sampler's LATENT_OPTIONS it reads
    clean_clock: float = 0.0  # what the network is told beside clean text
    latents_only: bool = False  # its schedule keeps every token masked until time 0
    block_length: int | None = None

    def __init__(
        self,
        tokens: TokenProcess,
        schedule: Schedule | None = None,
        objective: Objective | None = None,
        options: Any = None,
    ) -> None:
        super().__init__()
        self.tokens, self.options = tokens, options or self.Options()
        self.schedule = self._adopted("schedule", schedule or Schedule())
        self.objective = self._adopted("objective", objective or Objective())

    def _adopted(self, kind: str, part: Part) -> Part:
        """A copy of `part`, whose parameters and modules are its own even if its class holds them."""
        part = copy.copy(part)
        members = {name: value for owner in (*type(part).__mro__[::-1], part) for name, value in vars(owner).items()}
        for name, value in members.items():
            if isinstance(value, nn.Parameter | nn.Module):
                vars(part)[name] = copy.deepcopy(value)
                setattr(self, f"{kind}_{name}", vars(part)[name])
        return part

    # Training.

    @abstractmethod
    def loss(self, network: Trainable, batch: CleanBatch, noise: Noise) -> Losses: ...

    def head_rows(self, batch: CleanBatch, noise: Noise) -> list[int] | None:
        """How many positions of each row its loss will send to the head, if the CPU can tell ahead."""
        return None

    def other_head_rows(self, batch: CleanBatch, noise: Noise) -> int:
        """Its loss's further products with the vocabulary, in trained rows of the head."""
        return 0

    def fitted(self, architecture: Architecture, table: bool) -> Architecture:
        """The network as its loss needs it, or an error. `table`: whether the latents are fixed vectors of tokens."""
        require(
            "memory" in self.needs or not architecture.memory,
            "model.memory=true is only learned from passes in a row. Add objective=rollout.",
        )
        return replace(architecture, jumps=("table" if table else "contextual") if "jumps" in self.needs else None)

    # Sampling.

    @abstractmethod
    def start(self, template: Template, noise: Noise) -> State: ...

    @abstractmethod
    def step(self, network: Denoiser, state: Any, noise: Noise) -> State:
        """One reverse step from what `start` or the last step returned. Returning `state` itself ends the sampling."""

    def sample(self, network: Denoiser, template: Template, noise: Noise) -> Iterator[State]:
        """The state after each step."""
        state = self.start(template, noise)
        while state.index < state.steps:
            before, state = state, self.step(network, state, noise.fork(state.index))
            if state is before:
                break
            yield state
        require(state.finite, "The model's output is not finite. Try an earlier checkpoint.")
        unfinished = (state.tokens == template.mask_id).any(1)
        require(
            not (unfinished if template.stopped is None else unfinished & ~template.stopped).any(),
            f"reveal={template.sampler.reveal} left masks after its last step. A rule must reveal them all by then.",
        )

    def follow(self, network: Denoiser, template: Template, noise: Noise) -> Iterator[Choice]:
        """The path `template.replay` once more. Each choice can be backpropagated before the next is asked for."""
        choices = (state.choice for state in self.sample(network, template, noise))
        return (choice for choice in choices if choice is not None and len(choice.hidden))

    def expected_latents(self, network: Denoiser, masks: Tensor, noise: Noise) -> Tensor:
        """[B, L, d]: the encoder's latents that it expects of rows of `masks` [B, L]. Steering starts from these."""
        raise UserError(f"The method {type(self).__name__} cannot be steered. Derive it from CCDD's.")

    @torch.no_grad()
    def latent_tokens(self, network: Denoiser, state: State, row: int) -> list[int]:
        """The likeliest tokens of one sample from its latents alone. Empty if the state carries none."""
        if state.latents is None:
            return []
        template, clock = state.template, torch.ones_like(state.time)
        inputs = Inputs(template.tokens, state.latents, clock, template.held(state.time), estimate=state.estimate)
        inputs = inputs._replace(attention_mask=template.attention_mask).rows(state.tokens.new_tensor([row]))
        likeliest = torch.cat([logits.argmax(1) for _, logits in network.head.logits(network(inputs).hidden[0])])
        return likeliest.where(template.free[row], template.tokens[row]).tolist()

    @property
    def default_reveal(self) -> str:
        return "ancestral"

    def rule(self, sampler: Sampler) -> RevealRule:
        """The rule that it follows under this sampler, or an error if it cannot follow the sampler."""
        return rule_class(sampler.reveal)(sampler)

    def planned_passes(self, sampler: Sampler) -> int | None:
        """What a sampler may spend on a row or a block, if that is known ahead. Sweeps pair models by it."""
        return None if self.causal or self.rule(sampler).adaptive else sampler.steps

    def pass_length(self, length: int) -> int:
        """How many positions of a row of this length it writes together."""
        return 1 if self.causal else self.block_length or length

    def written_length(self, end: int, length: int) -> int:
        """How much of a row of this length it writes, if the text's end token stands at the position `end`."""
        size = self.pass_length(length)
        return min(length, (end // size + 1) * size)

    # What evaluation asks.

    def likelihood(self, network: Denoiser, batch: CleanBatch, noise: Noise) -> dict[str, Tensor]:
        """`batch.asked.figure` at least: an unbiased one-draw estimate of each row's nats, as [B] float64."""
        return {}

    @property
    def exact(self) -> bool:
        """Whether its likelihood takes one pass, and no noise."""
        return self.figures.get("ppl_bound") == "exact"

    @property
    def causal(self) -> bool:
        """Whether a position sees only those before it."""
        return "causal" in self.needs

    @property
    def sees_later_text(self) -> bool:
        return not (self.causal or self.block_length)

    @property
    def has_latent(self) -> bool:
        return "latent" in self.needs

    @property
    def removes_masks(self) -> bool:
        """Whether it samples by drawing tokens at masks alone."""
        return self.fills_masks and self.tokens.masks_only

    @property
    def has_path_likelihood(self) -> bool:
        """Whether it removes masks in any order that it is given, as `ppl_in_passes` needs."""
        return self.removes_masks and not self.exact

    @property
    def predicts_one_mask(self) -> bool:
        """Whether it was trained on masks among clean tokens."""
        return self.fills_masks and self.tokens.noise != "uniform"

    def predict_mask(self, network: Denoiser, tokens: Tensor, real: Tensor | None, cache: Cache | None) -> Tensor:
        """The head's input [B, L, D] for rows with one mask each. The token clock shows the share that is masked."""
        lengths = (torch.ones_like(tokens) if real is None else real).sum(1).tolist()
        m = 1 / tokens.new_tensor([1 if self.exact else self.pass_length(length) for length in lengths]).double()
        return network(Inputs(tokens, None, m, self.schedule.time_at(m), real, cache=cache)).hidden

    def decodes_to(self, network: Denoiser, batch: CleanBatch) -> Tensor:
        """[B] bool: whether greedy decoding, without a latent, writes the scored tokens.

        The surest token is written first, and a row is given up at its first wrong one.
        """
        mask_id, wrong = self.tokens.mask_id, torch.zeros_like(batch.scored[:, 0])
        steps = self.block_length or int(batch.scored.sum(1).max())
        reveal = "confidence" if self.removes_masks else "ancestral"
        sampler = Sampler(steps, guidance=0.0, reveal=reveal, time_grid="tokens", temperature=0.0)
        tokens = batch.tokens.masked_fill(batch.scored, mask_id)
        template = Template(tokens, mask_id, sampler, attention_mask=batch.attention_mask, stopped=wrong)
        for state in self.sample(network, template, Noise(wrong.long(), ("greedy",))):
            if self.removes_masks:
                wrong |= ((state.tokens != batch.tokens) & (state.tokens != mask_id)).any(1)
        return (state.tokens == batch.tokens).all(1)

    def require_probeable(self, name: str) -> None:
        require(
            not self.causal,
            f"{name} is causal, so it has no denoising steps. Give it as task.ar, beside a diffusion model.",
        )


class Wrapper(Method):
    """Holds another method, and is that method in all that a subclass does not change."""

    method: Method

    def __init__(self, method: Method) -> None:
        """The held method is not a submodule, so its parameters keep the names under which they are stored."""
        super().__init__(method.tokens)
        traits = ("backbone", "needs", "figures", "fills_masks", "latent_options", "clean_clock", "latents_only")
        for name in (*traits, "block_length", "schedule", "objective", "options"):
            setattr(self, name, getattr(method, name))
        vars(self)["method"] = method

    def head_rows(self, batch: CleanBatch, noise: Noise) -> list[int] | None:
        return self.method.head_rows(batch, noise)

    def start(self, template: Template, noise: Noise) -> State:
        return self.method.start(template, noise)

    def step(self, network: Denoiser, state: Any, noise: Noise) -> State:
        return self.method.step(network, state, noise)

    def expected_latents(self, network: Denoiser, masks: Tensor, noise: Noise) -> Tensor:
        return self.method.expected_latents(network, masks, noise)

    @property
    def default_reveal(self) -> str:
        return self.method.default_reveal

    def rule(self, sampler: Sampler) -> RevealRule:
        return self.method.rule(sampler)

    def planned_passes(self, sampler: Sampler) -> int | None:
        return self.method.planned_passes(sampler)
