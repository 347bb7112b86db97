"""The tests that every backbone must pass. Ours run them, and so can a plug-in's:

class TestMine(ccdd.testing.BackboneContract):
    backbone = "mine"
"""

from typing import Any, ClassVar

import torch
from torch.testing import assert_close

from ccdd.backbones.architecture import Architecture
from ccdd.backbones.base import Backbone
from ccdd.backbones.build import build_backbone
from ccdd.diffusion.denoiser import Cache, Denoised, Inputs
from ccdd.models.weights import backbone_with
from ccdd.modules.trial import perturb

ROWS, LENGTH, VOCAB_SIZE, WIDTH = 2, 8, 11, 16


def _assert_same(first: torch.Tensor | None, second: torch.Tensor | None, rule: str) -> None:
    assert_close(first, second, atol=2e-4, rtol=2e-4, msg=lambda details: f"{rule}\n{details}")


class BackboneContract:
    backbone: ClassVar[str]  # its registered name
    options: ClassVar[dict[str, Any]] = {}  # its `model.options`
    layers: ClassVar[Any] = "dit"
    latent_dim: ClassVar[int] = 2  # 0 for a network of tokens alone

    def network(self, dropout: float = 0.0) -> Backbone:
        torch.manual_seed(0)
        sizes: dict[str, Any] = {"width": WIDTH, "depth": 2, "heads": 2, "cond_dim": 8, "latent_dim": self.latent_dim}
        chosen = {"dropout": dropout, "learned_positions": LENGTH, "layers": self.layers, "options": self.options}
        network = build_backbone(Architecture(self.backbone, VOCAB_SIZE, mask_id=0, **sizes, **chosen))
        perturb(network, 0.2)
        return network.eval()

    def inputs(self) -> Inputs:
        random, clock = torch.Generator().manual_seed(1), torch.tensor([0.5, 0.25])
        latents = torch.randn(ROWS, LENGTH, self.latent_dim, generator=random) if self.latent_dim else None
        return Inputs(torch.randint(VOCAB_SIZE, (ROWS, LENGTH), generator=random), latents, clock, clock)

    def _gradients(self, network: Backbone) -> dict[str, torch.Tensor | None]:
        output: Denoised = network(self.inputs())
        targets = torch.ones(ROWS * LENGTH, dtype=torch.long)
        loss = network.head.cross_entropy(output.hidden.flatten(0, 1), targets, targets.float())
        (loss if output.latents is None else loss + output.latents.square().sum()).backward()
        return {name: weight.grad for name, weight in network.named_parameters()}

    def test_it_returns_states_and_latents_for_each_position(self) -> None:
        output = self.network()(self.inputs()._replace(layers=(0, 2)))
        assert output.hidden.shape == (ROWS, LENGTH, WIDTH)
        assert {layer: state.shape for layer, state in output.states["tokens"].items()} == dict.fromkeys(
            (0, 2), output.hidden.shape
        )
        assert not self.latent_dim or output.latents.shape == (ROWS, LENGTH, self.latent_dim)

    def test_padding_and_other_rows_change_nothing(self) -> None:
        network, inputs, length = self.network(), self.inputs(), LENGTH - 3
        both = network(inputs._replace(attention_mask=torch.arange(LENGTH) < torch.tensor([[length], [LENGTH]])))
        latents = None if inputs.latents is None else inputs.latents[:1, :length]
        alone = network(Inputs(inputs.tokens[:1, :length], latents, inputs.token_clock[:1], inputs.latent_clock[:1]))
        rule = "A row must not depend on its padding (see `context.real`) or on the other rows."
        _assert_same(both.hidden[:1, :length], alone.hidden, rule)
        _assert_same(both.latents[:1, :length] if self.latent_dim else None, alone.latents, rule)

    def test_a_position_sees_later_ones_unless_it_is_causal(self) -> None:
        network, inputs = self.network(), self.inputs()
        changed = inputs.tokens.clone()
        changed[:, 4] = (changed[:, 4] + 1) % VOCAB_SIZE
        same = (network(inputs).hidden == network(inputs._replace(tokens=changed)).hidden).all(2).all(0).tolist()
        assert (same[:5], same[5]) == ([True] * 5, False) if network.causal else same[3:6] == [False] * 3

    def test_a_cache_changes_nothing(self) -> None:
        network, inputs, cache = self.network(), self.inputs(), Cache()
        ends = (3, 4, 6, LENGTH) if network.causal else (LENGTH,)
        parts = [network(inputs._replace(tokens=inputs.tokens[:, :end], cache=cache)).hidden for end in ends]
        _assert_same(torch.cat(parts, 1), network(inputs).hidden, "A cached pass must equal a whole one.")

    def test_it_reads_its_latents_and_takes_none_for_zeros(self) -> None:
        network, inputs = self.network(), self.inputs()
        dropped = network(inputs._replace(latents=None)).hidden
        assert torch.equal(network(inputs).hidden, dropped) == (inputs.latents is None)
        if inputs.latents is not None:
            _assert_same(dropped, network(inputs._replace(latents=0 * inputs.latents)).hidden, "None must mean zeros.")

    def test_every_weight_gets_a_gradient_also_in_bf16(self) -> None:
        """Several devices would wait for ever for a weight that gets none."""
        for bf16 in (False, True):
            with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                gradients = self._gradients(self.network().train())
            unused = [name for name, gradient in gradients.items() if gradient is None or not gradient.isfinite().all()]
            assert not unused, f"These weights get no finite gradient: {unused}"

    def test_activation_checkpointing_changes_no_gradient(self) -> None:
        found = []
        for enabled in (False, True):
            network = self.network(dropout=0.2).train()
            network.activation_checkpointing = enabled
            found.append(self._gradients(network))
        assert_close(*found)

    def test_it_comes_back_from_its_architecture_and_weights(self) -> None:
        network = self.network(dropout=0.2)
        loaded = backbone_with(network.architecture, network.state_dict(), "its state dict").eval()
        rule = "All that is random must be in the state dict, and dropout must be off in evaluation."
        _assert_same(loaded(self.inputs()).hidden, network(self.inputs()).hidden, rule)
