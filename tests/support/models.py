"""Models whose right answers are known."""

from collections import deque

import torch

from ccdd import Objective, Schedule
from ccdd.backbones.architecture import Architecture
from ccdd.backbones.base import build_backbone
from ccdd.backbones.head import VocabularyHead
from ccdd.diffusion.clean import CleanBatch, LikelihoodRequest
from ccdd.diffusion.denoiser import Denoised
from ccdd.diffusion.noise import Noise
from ccdd.diffusion.tokens import TokenProcess
from ccdd.methods.build import build_method
from ccdd.sampling.settings import Sampler
from ccdd.sampling.state import Template

VOCAB, MASK = 5, 2  # the mask sits in the middle, as BERT's does
TEXTS = torch.tensor([[0, 0, 0], [1, 1, 3], [3, 4, 1], [0, 4, 4]])
CHANCES = torch.tensor([0.5, 0.25, 0.125, 0.125], dtype=torch.float64)
ENTROPY = float(-(CHANCES * CHANCES.log()).sum())
TABLE = torch.tensor([[1.0, 1.0], [1.0, -1.0], [0.0, 0.0], [-1.0, 1.0], [-1.0, -1.0]])
SHAPES = {"mdlm": ("dit", 0), "mdit": ("dit", 2), "mmdit": ("mmdit", 2), "moedit": ("moedit", 2)}


def make_method(noise="mask", name="mdit", objective=None, block_length=None, **schedule):
    """It serves a network of tokens alone too."""
    tokens = TokenProcess(VOCAB, MASK, noise, 0.2 if noise == "gidd" else 0.0)
    name = "continuous" if schedule.get("latents_only") else name
    return build_method(name, tokens, Schedule(**schedule), objective or Objective(p_prompt=0), None, block_length)


def method_for(model, method, objective=None):
    """`method`, without its latent if the network has none, and with `objective`."""
    name = "ar" if method.causal else "looped" if method.exact else "mdit" if model.latent_dim else "mdlm"
    name = "continuous" if method.latents_only else name
    return build_method(name, method.tokens, method.schedule, objective or method.objective, None, method.block_length)


def loss_of(objective, model, method, clean, noise, rows):
    clean = clean._replace(step_rows=rows, latents=clean.latents if model.latent_dim else None)
    return method_for(model, method, objective).loss(model, clean, noise)


def token_nats(model, method, clean, level, noise, *asked):
    """`asked` is the figure, p_r and t_min."""
    asked = LikelihoodRequest(level, *asked)
    return method_for(model, method).likelihood(model, clean._replace(asked=asked), noise)[asked.figure]


@torch.no_grad()
def denoise(model, method, tokens, sampler, noise, ends=(), real=None, **options):
    template = Template(tokens, method.tokens.mask_id, sampler, model.latent_dim, real, ends, **options)
    yield from method_for(model, method).sample(model, template, noise)


def source_batch(rows):
    """The source's texts in their exact proportions."""
    tokens = TEXTS.repeat_interleave((CHANCES * rows).long(), 0)
    tokens = tokens[torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0))]
    return CleanBatch(tokens, torch.ones_like(tokens, dtype=torch.bool), None, TABLE[tokens])


class ExactDenoiser:
    """Bayes' rule over TEXTS. A position's own token is left out of its prediction, as GIDD's optimum requires."""

    self_conditioning = False

    def __init__(self, process, joint=False, chances=CHANCES):
        self.method, self.chances, self.latent_dim = process, chances, 2 * joint
        self.head = VocabularyHead(VOCAB, VOCAB, MASK).requires_grad_(False)
        self.head.weight[:VOCAB] = torch.eye(VOCAB)
        self.rows = 0

    def __call__(self, inputs):
        tokens, latents, token_clock, latent_clock = inputs[:4]
        self.rows += len(tokens)
        noisy, m = tokens[:, None], token_clock.double()[:, None, None]
        evidence = self.method.tokens.probability(noisy, (noisy == TEXTS).double(), m).clamp(min=1e-40).log()
        total = self.chances.log() + evidence.sum(-1)  # [B, texts]
        clean = TABLE[TEXTS].double() * self.method.schedule.latent_scale
        if latents is not None:
            alpha, sigma = (part[:, None, None, None] for part in self.method.schedule.coefficients(latent_clock))
            distance = ((latents[:, None] - alpha * clean) / sigma).square().sum((2, 3))
            total = total - 0.5 * distance * latents.flatten(1).any(1, keepdim=True)
        others = (total[..., None] - evidence).softmax(1)
        hidden = torch.einsum("bsl,slv->blv", others, torch.eye(VOCAB).double()[TEXTS]).clamp(min=1e-30).log()
        mean = torch.einsum("bs,sld->bld", total.softmax(1), clean).float() if self.latent_dim else None
        return Denoised(hidden.float(), mean)


def random_backbone(name, randomise=True, **changes):
    """With every weight off its initial zero, so that every path carries signal."""
    kind, latent_dim = SHAPES[name]
    torch.manual_seed(0)
    fields = {"vocab_size": VOCAB, "mask_id": MASK, "width": 16, "depth": 2, "heads": 2, "cond_dim": 8}
    model = build_backbone(Architecture(**{**fields, "kind": kind, "latent_dim": latent_dim, **changes}))
    if randomise:
        with torch.no_grad():
            for weight in model.parameters():
                weight += 0.2 * torch.randn_like(weight)
    return model


def last_step(model, process, template, first=0, eos_id=None, **options):
    ends = () if eos_id is None else (eos_id,)
    noise = Noise(torch.arange(first, first + len(template)), ("test",))
    return deque(denoise(model, process, template, Sampler(**options), noise, ends), maxlen=1)[0]


def blank(rows, length=3):
    return torch.full((rows, length), MASK)


def frequencies(tokens):
    return (tokens[:, None] == TEXTS).all(-1).double().mean(0)
