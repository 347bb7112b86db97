"""What probes read in the sampling loop's own passes, kept on disk so that a study resumes and can be refitted."""

import json
import math
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm

from ccdd.common.errors import require
from ccdd.common.storage import human_bytes, write_text
from ccdd.diffusion.denoiser import Inputs
from ccdd.models.generate import Observer, Sample
from ccdd.models.model import Model
from ccdd.sampling.canvas import Canvas
from ccdd.sampling.settings import Sampler
from ccdd.sampling.state import Pass, State

FORMAT = 1
CHUNK = 128  # problems between two saves
SIGNALS, POOLED = "signals", "pooled"  # the streams that the combined probe reads
POOLINGS = ("mean", "max", "least_sure")
QUANTILES = (0.25, 0.5, 0.75, 0.9)
SIGNAL_COUNT = 2 * (12 + len(QUANTILES))
FLOOR = 1e-4  # under this many nats, a signal is rounding
PAPER_STEPS, PAPER_TOTAL = (0, 1, 4, 16, 32, 64), 128  # and the last
LATENT = "latent"  # a stream of two "layers": z_t, and the network's estimate of z_0
CONFIDENCE = "confidence"  # a stream of one layer: the masks' entropy and largest probability


@dataclass(frozen=True)
class Generation:
    """All that decides the features, besides the model and its prompts."""

    sampler: Sampler
    seed: int
    steps: tuple[int, ...]
    regions: int
    combined: bool = False  # also keep what the combined probe reads


def _by_position(model: Model, hidden: Tensor, tokens: Tensor, free: Tensor) -> Tensor:
    """[4, n, L]: the entropy, the best token's surprisal, the runner-up's odds, the standing token's surprisal."""
    standing = tokens[free]
    values = hidden.new_zeros(len(standing), 4, dtype=torch.float32)
    for rows, logits in model.denoiser.head.logits(hidden[free]):
        log_p = logits.log_softmax(1)
        best, second = log_p.topk(2).values.unbind(1)
        kept = log_p.gather(1, standing[rows, None].clamp(max=log_p.shape[1] - 1))[:, 0]
        entropy = torch.special.entr(log_p.exp()).sum(1)
        values[rows] = torch.stack([entropy, -best, (second - best).exp(), -kept.clamp(min=-100)], 1)
    return values.new_zeros(*free.shape, 4).index_put((free,), values).permute(2, 0, 1)


def read_confidence(model: Model, step: State, chosen: Tensor, free: Tensor) -> tuple[Tensor, Tensor]:
    """The combined probe's signals [n, SIGNAL_COUNT], and the undecided position [n] whose best token is least likely.

    `chosen` [n] indexes the rows of the step's pass, and `free` [n, L] is their answers' positions.
    Each signal is 0 for a model that is sure. It is given on two scales, so that a linear probe can bend.
    """
    network, noising = step.network, model.spec.method.tokens
    assert network is not None
    tokens = network.tokens[chosen]
    masked = free & (tokens == noising.mask_id)
    undecided = masked if noising.masks_only else free
    entropy, surprisal, odds, standing = _by_position(model, network.output.hidden[chosen], tokens, free)
    written = -step.confidence[network.rows[chosen]].nan_to_num(1).clamp(min=1e-30).log().float()
    parts = (entropy, surprisal, odds, written, standing), (undecided, undecided, undecided, free, free & ~masked)
    inside = [values.where(where, 0) for values, where in zip(*parts, strict=True)]
    quantiles = surprisal.where(undecided, torch.nan).nanquantile(surprisal.new_tensor(QUANTILES), 1).nan_to_num(0)
    count = undecided.sum(1)
    sizes = [count / free.sum(1), inside[0].sum(1) / count.clamp(min=1)]
    raw = torch.stack([*(v.sum(1) for v in inside), *(v.amax(1) for v in inside), *quantiles, *sizes], 1)
    least_sure = surprisal.where(undecided | (free & (count == 0)[:, None]), -1).argmax(1)
    return torch.cat([raw.log1p(), (raw + FLOOR).log()], 1), least_sure


def pool_states(states: Tensor, free: Tensor, least_sure: Tensor) -> Tensor:
    """[n, len(POOLINGS), width], from one layer's `states` [n, L, width]."""
    states, inside = states.float(), free[..., None]
    mean = states.where(inside, 0).sum(1) / inside.sum(1)
    rows = torch.arange(len(states), device=states.device)
    return torch.stack([mean, states.where(inside, -torch.inf).amax(1), states[rows, least_sure]], 1)


def scaled_steps(total: int) -> list[int]:
    """The paper's steps, for a sampler with another count."""
    return sorted({min(math.ceil(step * total / PAPER_TOTAL), total - 1) for step in PAPER_STEPS} | {total - 1})


def region_members(free: Tensor, regions: int) -> Tensor:
    """[n, regions, L] bool: the generated positions, in equal consecutive parts."""
    region = (free.cumsum(1) - 1) * regions // free.sum(1, keepdim=True)
    return free[:, None] & (region[:, None] == torch.arange(regions, device=free.device)[:, None])


def pooled(members: Tensor, states: Tensor) -> Tensor:
    """[n, regions, width]: the mean of `states` [n, L, width] over each region, and 0 for an empty one."""
    with torch.autocast(states.device.type, enabled=False):
        inside = states.float().where(members.any(1)[..., None], 0)  # padding may hold anything
        return members.float() @ inside / members.sum(2, keepdim=True).clamp(min=1)


class Capture(Observer):
    """A sample that needs no pass in a watched step is read in its next one, which sees the same tokens.

    One that finishes before a watched step is read in its last pass.
    """

    def __init__(self, model: Model, generation: Generation, kept: "Features") -> None:
        self.model, self.steps, self.generation, self.kept = model, generation.steps, generation, kept
        self.layers = range(model.spec.architecture.depth + 1)

    def begin(self, index: Tensor, free: Tensor) -> None:
        self.index, self.free = index, free
        self.waiting = torch.ones(len(index), len(self.steps), dtype=torch.bool, device=index.device)

    def _confidence(self, network: Pass, chosen: Tensor, members: Tensor) -> Tensor:
        """[n, 1, regions + 1, 2]: by region, then over all. Without a mask the model is taken to be sure."""
        noising = self.model.spec.method.tokens
        if noising.masks_only:
            members = members & (network.tokens[chosen] == noising.mask_id)[:, None]
        where = members.any(1)
        hidden = network.output.hidden[chosen][where]
        values = hidden.new_zeros(len(hidden), 2, dtype=torch.float32)
        for rows, logits in self.model.denoiser.head.logits(hidden):
            shares = logits.softmax(1)
            values[rows] = torch.stack([torch.special.entr(shares).sum(1), 1 - shares.amax(1)], 1)
        spread = values.new_zeros(*where.shape, 2).index_put((where,), values)
        entropy, doubt = pooled(torch.cat([members, where[:, None]], 1), spread).unbind(-1)
        return torch.stack([entropy, 1 - doubt], -1)[:, None]

    def _features(self, step: State, network: Pass, chosen: Tensor) -> dict[str, Tensor]:
        """`chosen` indexes the rows of the pass."""
        free = self.free[network.rows[chosen]]
        members, output = region_members(free, self.generation.regions), network.output
        streams = {name: [states[layer] for layer in self.layers] for name, states in (output.states or {}).items()}
        if network.latents is not None and output.latents is not None:
            streams[LATENT] = [network.latents, output.latents]
        features = {name: torch.stack([pooled(members, one[chosen]) for one in streams[name]], 1) for name in streams}
        if self.generation.combined:
            signals, least_sure = read_confidence(self.model, step, chosen, free)
            layers = [pool_states(state[chosen], free, least_sure) for state in streams["tokens"]]
            features |= {SIGNALS: signals[:, None, None], POOLED: torch.stack(layers, 1)}
        return features | {CONFIDENCE: self._confidence(network, chosen, members)}

    def see(self, step: State) -> None:
        if step.network is None:
            return
        rows, spec = step.network.rows, self.model.spec
        reached = rows.new_tensor(self.steps) < step.index
        finished = ~(step.tokens[rows] == spec.tokenizer.mask_id).any(1) & spec.method.tokens.masks_only
        due = self.waiting[rows] & (reached | finished[:, None])
        self.waiting[rows] &= ~(due & reached)  # a finished sample may be masked again, and is then read anew
        chosen = due.any(1).nonzero()[:, 0]
        features = self._features(step, step.network, chosen) if len(chosen) else {}
        for place in due.any(0).nonzero()[:, 0].tolist():
            part = due[chosen, place]
            self.kept.store(place, self.index[rows[chosen[part]]], {name: own[part] for name, own in features.items()})


@torch.no_grad()
def last_prompt_states(model: Model, prompts: Sequence[list[int]]) -> Tensor:
    """[n, layers, 1, width]: a causal model's states at the last token of each prompt."""
    lengths = torch.tensor([len(prompt) for prompt in prompts], device=model.device)
    rows = [F.pad(lengths.new_tensor(prompt), (0, int(lengths.max()) + 1 - len(prompt))) for prompt in prompts]
    clock, layers = torch.ones(len(rows), device=model.device), range(model.spec.architecture.depth + 1)
    with model.autocast():
        states = model.denoiser(Inputs(torch.stack(rows), None, clock, clock, layers=layers)).states
    assert states is not None
    every = torch.arange(len(rows), device=model.device)
    return torch.stack([state[every, lengths].float() for state in states["tokens"].values()], 1)[:, :, None]


class Features:
    """The answers and their features: in memory without a folder. A damaged folder starts again."""

    def __init__(self, folder: Path | None, steps: tuple[int, ...], problems: int) -> None:
        self.folder, self.steps, self.problems = folder, steps, problems
        self.answers: list[str] = []
        self.streams: dict[str, np.ndarray] = {}  # each is [steps, layers, regions, problems, width], in float32
        if folder is not None:
            with suppress(OSError, EOFError, ValueError, KeyError):
                stored = json.loads((folder / "answers.json").read_text(encoding="utf-8"))
                streams = {name: np.load(folder / f"{name}.npy", mmap_mode="r+") for name in stored["streams"]}
                self.answers, self.streams = stored["answers"], streams

    def _make(self, name: str, layers: int, regions: int, width: int) -> np.ndarray:
        shape = (len(self.steps), layers, regions, self.problems, width)
        if self.folder is None:
            return np.zeros(shape, np.float32)
        (path := self.folder / f"{name}.npy").unlink(missing_ok=True)
        size, free = 4 * int(np.prod(shape)), shutil.disk_usage(self.folder).free
        require(size < free, f"The features need {human_bytes(size)} in {self.folder}. Set cache_dir to a larger disk.")
        return np.lib.format.open_memmap(path, "w+", np.float32, shape)

    def store(self, place: int, index: Tensor, features: dict[str, Tensor]) -> None:
        """`features` are [n, layers, regions, width], for the samples `index` [n] at one of the watched steps."""
        for name, values in features.items():
            if name not in self.streams:
                self.streams[name] = self._make(name, *values.shape[1:])
            self.streams[name][place][:, :, index.cpu().numpy()] = values.permute(1, 2, 0, 3).cpu().numpy()


def collect(
    model: Model,
    canvases: Sequence[Canvas],
    read: Callable[[Sample], str],
    generation: Generation,
    batch_size: int,
    folder: Path | None = None,
) -> Features:
    """The caller holds the lock of any `folder`. A causal model gives only its states at the prompt's last token."""
    kept, causal = Features(folder, generation.steps, len(canvases)), model.spec.method.causal
    observers = [] if causal else [Capture(model, generation, kept)]
    firsts = range(len(kept.answers), len(canvases), size := -(-CHUNK // batch_size) * batch_size)
    for first in tqdm(firsts, "Generating", unit="chunk", leave=False, disable=None if folder else True):
        chunk = canvases[first : first + size]
        samples = model.sample(chunk, generation.sampler, generation.seed, batch_size, 0, False, observers, first)
        for start in range(0, len(samples), batch_size) if causal else ():
            batch = samples[start : start + batch_size]
            states = last_prompt_states(model, [sample.tokens[: sample.canvas.given_end] for sample in batch])
            kept.store(0, states.new_tensor([sample.index for sample in batch]).long(), {"tokens": states})
        kept.answers += map(read, samples)
        if folder is not None:  # the answers go last, so those in their file have whole features
            for array in kept.streams.values():
                array.flush()  # type: ignore[attr-defined]
            stored = {"format": FORMAT, "steps": kept.steps, "streams": list(kept.streams), "answers": kept.answers}
            write_text(folder / "answers.json", json.dumps(stored))
    return kept
