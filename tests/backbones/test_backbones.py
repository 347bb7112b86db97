import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from ccdd import Inputs, Objective
from ccdd.backbones.architecture import Architecture, matched_depth
from ccdd.backbones.base import build_backbone
from ccdd.backbones.layers import Context, rotary_tables, rotate
from ccdd.diffusion.clean import CleanBatch
from ccdd.diffusion.noise import Noise
from tests.support.models import (
    MASK,
    SHAPES,
    TABLE,
    blank,
    last_step,
    loss_of,
    make_method,
    random_backbone,
    token_nats,
)
from tests.support.runs import options_of

HALF = torch.full((2,), 0.5)


def inputs(length=6):
    torch.manual_seed(1)
    return torch.randint(5, (2, length)), torch.randn(2, length, 2), HALF, HALF


@pytest.mark.parametrize(
    ("name", "millions"), [("mdlm", 92.13), ("mdit", 92.13), ("mmdit", 216.15), ("moedit", 103.97)]
)
def test_the_small_size_has_the_papers_parameters(name, millions):
    size, (kind, latent_dim) = options_of("train", "size=small")["size"], SHAPES[name]
    depth = matched_depth(kind, size["depth"])
    with torch.device("meta"):
        model = build_backbone(
            Architecture(kind, 100, 0, size["width"], depth, size["heads"], size["cond_dim"], latent_dim)
        )
    assert round(sum(weight.numel() for weight in model.blocks.parameters()) / 1e6, 2) == millions


def test_rotary_positions_are_a_rotation_by_position_times_frequency():
    heads = torch.randn(1, 5, 1, 8)
    angles = torch.arange(5.0)[:, None, None] * 10_000 ** (-torch.arange(4) / 4)
    turned = torch.complex(*heads.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    context = Context(None, *rotary_tables(5, 8, heads.device), None)
    torch.testing.assert_close(rotate(heads, context), torch.cat([turned.real, turned.imag], -1))


@pytest.mark.parametrize("name", ["mdit", "mmdit", "moedit"])
def test_each_clock_matters_and_no_latent_is_a_zero_latent(name):
    model, (tokens, latents, *_) = random_backbone(name), inputs()
    base = model(Inputs(tokens, latents, HALF, HALF, layers=(0, 2)))
    assert not torch.allclose(model(Inputs(tokens, latents, HALF / 2, HALF)).hidden, base.hidden)
    assert not torch.allclose(model(Inputs(tokens, latents, HALF, HALF / 2)).hidden, base.hidden)
    assert torch.equal(
        model(Inputs(tokens, None, HALF, HALF)).hidden, model(Inputs(tokens, 0 * latents, HALF, HALF)).hidden
    )
    streams = ["tokens"] if name == "mdit" else ["tokens", "latents"]
    assert {stream: list(states) for stream, states in base.states.items()} == {stream: [0, 2] for stream in streams}


def accuracy_from_latents(model, steps):
    """Teach the model to read each token off its latent, with every token masked."""
    optimizer, one = torch.optim.Adam(model.parameters(), 0.01), torch.ones(24)
    for _ in range(steps):
        tokens = torch.tensor([0, 1, 3, 4])[torch.randint(4, (24, 4))]
        hidden = model(Inputs(blank(24, 4), TABLE[tokens], one, one)).hidden.flatten(0, 1)
        model.head.cross_entropy(hidden, tokens.flatten(), torch.ones(96)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return (next(model.head.logits(hidden))[1].argmax(-1) == tokens.flatten()).float().mean()


@pytest.mark.parametrize("name", ["mdit", "mmdit", "moedit"])
def test_on_an_all_mask_input_each_position_finds_its_own_latent(name):
    assert accuracy_from_latents(random_backbone(name, randomise=False, depth=1, width=32), 150) > 0.95


def test_without_rotary_cross_attention_mmdit_cannot_tell_masked_positions_apart():
    _, latents, *_ = inputs()
    hidden = random_backbone("mmdit", cross_rotary=False)(Inputs(blank(2, 6), latents, HALF, HALF)).hidden
    torch.testing.assert_close(hidden, hidden[:, :1].expand_as(hidden), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("experts", "active"), [(2, 1), (2, 2), (4, 2)])
def test_experts_match_the_dense_formula_and_the_router_learns_from_the_task(experts, active):
    layer = random_backbone("moedit", experts=experts, active_experts=active).blocks[0].experts
    states = torch.randn(2, 9, 16)
    mixed, routing = layer(states, None)
    shares = layer.router(states).softmax(-1)
    used = shares >= shares.topk(active).values[..., -1:]
    torch.testing.assert_close(
        mixed, sum((shares * used)[..., i, None] * layer.experts[i](states) for i in range(experts))
    )
    assert routing.load.tolist() == [used.sum((0, 1)).tolist()]
    assert torch.autograd.grad(mixed.square().sum(), layer.router.weight)[0].abs().min() > 0


def test_the_balancing_loss_brings_a_starved_expert_back():
    layer, states = random_backbone("moedit").blocks[0].experts, torch.randn(4, 64, 16) + 1
    layer.router.weight.data += torch.tensor([[0.2], [-0.2]])
    assert layer(states, None)[1].load.min() < 10
    optimizer = torch.optim.Adam(layer.router.parameters(), 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        layer(states, None)[1].imbalance.mean().backward()
        optimizer.step()
    assert layer(states, None)[1].load.min() > 90


@pytest.mark.parametrize("name", ["mdit", "mmdit", "moedit"])
def test_the_flop_count_is_torchs(name):
    model = random_backbone(name, width=64, cond_dim=2)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(Inputs(*inputs(64)))
    assert model.training_flops(2 * 64, 64, 0) / 3 == pytest.approx(counter.get_total_flops(), rel=0.01)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_nothing_builds_batch_by_length_by_vocabulary():
    model, process, tokens = random_backbone("mdit", vocab_size=20_000), make_method(), torch.ones(32, 64).long()
    clean, noise = CleanBatch(tokens, tokens != MASK, None, TABLE[tokens]), Noise(torch.arange(32), (0,))
    with Largest() as largest:
        loss_of(Objective(), model, process, clean, noise, 32).total(1, 1).backward()
        with torch.no_grad():
            token_nats(model, process, clean, noise.lattice("level", 1 / 32), noise)
        last_step(model, process, blank(10, 64), steps=1, guidance=1.5)
    assert largest.elements <= 256 * 20_032
