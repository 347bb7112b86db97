"""The tests that every backbone and every method must pass. Ours run them under pytest, and so can a plug-in's:

class TestMyBackbone(ccdd.testing.BackboneContract):
    backbone = "mine"

class TestMyMethod(ccdd.testing.MethodContract):
    options = ("model.name=mine",)
"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

import pytest
import torch
from torch.testing import assert_close

from ccdd.backbones.architecture import Architecture
from ccdd.backbones.base import Backbone, build_backbone
from ccdd.backbones.verify import LENGTH, perturb, trial_inputs, verify_attention, verify_padding
from ccdd.commands.config import read_request
from ccdd.commands.main import main
from ccdd.diffusion.clean import CleanBatch, LikelihoodRequest
from ccdd.diffusion.denoiser import Cache, Denoised, Inputs
from ccdd.diffusion.noise import Noise
from ccdd.formats.checkpoint import find_checkpoint, read_checkpoint
from ccdd.formats.loading import load
from ccdd.models.networks import network_with
from ccdd.training.plan import settle
from ccdd.training.rehearsal import is_read

ROWS, VOCAB_SIZE, WIDTH = 2, 11, 16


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
        return trial_inputs(self.network())

    def _gradients(self, network: Backbone) -> dict[str, torch.Tensor | None]:
        output: Denoised = network(trial_inputs(network))
        targets = torch.ones(ROWS * LENGTH, dtype=torch.long)
        loss = network.head.cross_entropy(output.hidden.flatten(0, 1), targets, targets.float())
        (loss if output.latents is None else loss + output.latents.square().sum()).backward()
        return {name: weight.grad for name, weight in network.named_parameters()}

    def test_it_returns_states_and_latents_for_each_position(self) -> None:
        output = self.network()(self.inputs()._replace(layers=(0, 2)))
        assert output.hidden.shape == (ROWS, LENGTH, WIDTH)
        shapes = {layer: state.shape for layer, state in output.states["tokens"].items()}
        assert shapes == dict.fromkeys((0, 2), output.hidden.shape)
        assert not self.latent_dim or output.latents.shape == (ROWS, LENGTH, self.latent_dim)

    def test_padding_and_other_rows_change_nothing(self) -> None:
        verify_padding(self.network())

    def test_a_position_sees_later_ones_unless_it_is_causal(self) -> None:
        verify_attention(self.network())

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
        loaded = network_with(network.architecture, network.state_dict(), "its state dict").eval()
        rule = "All that is random must be in the state dict, and dropout must be off in evaluation."
        _assert_same(loaded(self.inputs()).hidden, network(self.inputs()).hidden, rule)


SMALL_RUN = (
    *("data=random", "data.train_size=400", "data.valid_size=200", "seq_len=8", "batch_size=16", "encoder.dim=4"),
    *("size.width=16", "size.depth=1", "size.heads=2", "size.cond_dim=8", "sampler.steps=3", "max_steps=20"),
    *("optimizer.warmup_steps=0", "optimizer.decay=constant", "validation.limit=4", "validation.samples=0"),
    *("trainer.accelerator=cpu", "trainer.precision=32-true", "trainer.peak_tflops=1"),
)


class MethodContract:
    options: ClassVar[tuple[str, ...]]  # those of `ccdd train` that choose the method, or a part of one

    @classmethod
    def train(cls, folder: Path, *options: str) -> Path:
        assert main(["train", *SMALL_RUN, *cls.options, *options, f"output_dir={folder}"]) == 0
        return folder

    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, tmp_path_factory: pytest.TempPathFactory) -> Path:
        return cls.train(tmp_path_factory.mktemp("run"), "milestone_every=18")

    def test_its_bound_is_above_the_truth_on_random_words(self, run: Path, tmp_path: Path) -> None:
        if "ppl_bound" not in load(run, device="cpu").spec.method.figures:
            pytest.skip("it has no ppl_bound")
        assert main(["evaluate", f"checkpoint={run}", "device=cpu", "batch_size=200", f"output_dir={tmp_path}"]) == 0
        results = json.loads((tmp_path / "results.json").read_text())
        assert results["ppl_bound"] > results["ppl_true"] - 3 * results["ppl_bound_stderr"]

    def test_padding_and_batch_size_change_nothing(self, run: Path) -> None:
        model = load(run, device="cpu", precision="32-true")
        assert model.generate(3, batch_size=1) == model.generate(3, batch_size=3)
        tokens, real = torch.arange(16).view(2, 8) % 3, (torch.arange(8) < 5).expand(2, 8)
        tokens, latents = tokens + (tokens >= model.spec.tokenizer.mask_id), torch.randn(2, 8, 4)
        padded = CleanBatch(tokens, real, real, latents)
        batches = (padded, CleanBatch(tokens[:, :5], real[:, :5], None, latents[:, :5]))
        for figure in model.spec.method.figures:
            asked, noise = LikelihoodRequest(torch.tensor([0.3, 0.8]).double(), figure), Noise(torch.arange(2), ())
            nats = [model.spec.method.likelihood(model.denoiser, one._replace(asked=asked), noise) for one in batches]
            assert_close(*nats, atol=1e-3, rtol=1e-3)

    def test_prompts_stay(self, run: Path) -> None:
        model = load(run, device="cpu")
        canvases = model.canvases(4, " ".join("".join(model.generate(4)).split()[:2]))
        for sample in model.sample(canvases, model.spec.sampler, 0, 4):
            assert sample.tokens[: sample.canvas.given_end] == sample.canvas.tokens[: sample.canvas.given_end]
            assert model.spec.tokenizer.mask_id not in sample.tokens

    def test_each_of_its_options_changes_the_loss_or_a_step(self, run: Path) -> None:
        merged = read_request("train", [*SMALL_RUN, *self.options]).merge()
        merged.config["method"]["options"] = asdict(load(run, device="cpu").spec.method.options)
        settings = settle(merged)
        assert [name for name in settings.method.options if not is_read(settings, f"method.options.{name}")] == []

    def test_it_resumes_exactly_and_its_export_writes_the_same(self, run: Path, tmp_path: Path) -> None:
        (resumed := tmp_path / "resumed/checkpoints").mkdir(parents=True)
        (resumed / "last.ckpt").write_bytes(next(run.glob("checkpoints/step-*")).read_bytes())
        states = [read_checkpoint(find_checkpoint(folder))["ema"] for folder in (run, self.train(resumed.parent))]
        assert_close(*states, atol=0, rtol=0)
        assert main(["export", f"checkpoint={run}", f"output_dir={tmp_path / 'export'}"]) == 0
        models = [load(folder, device="cpu") for folder in (run, tmp_path / "export")]
        assert_close(*(model.spec.method.state_dict() for model in models), atol=0, rtol=0)
        assert models[0].generate(3) == models[1].generate(3)
