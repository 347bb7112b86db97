"""An optimizer step: the optimizer, its schedule, and clipping that skips a non-finite step without waiting."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ccdd.common.errors import require
from ccdd.methods.rewards import Rewards
from ccdd.models.networks import Network
from ccdd.modules.data import ENDLESS
from ccdd.modules.muon import Muon
from ccdd.modules.settings import OptimizerSettings, Recipe

MakeOptimizer = Callable[[Iterator[nn.Parameter]], Optimizer]
MakeScheduler = Callable[[Optimizer], Any]  # a scheduler that steps with the optimizer, or Lightning's dict for one


def stored_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """All but those of a frozen base, which have no optimizer state, no average and no place in a checkpoint."""
    stored = module.state_dict().keys()
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad or name in stored}


def build_optimizer(
    settings: OptimizerSettings, backbone: Network, bf16: bool, weights: Iterable[nn.Parameter] | None = None
) -> Optimizer:
    """`weights` are the backbone's, unless a module has more."""
    weights = weights or backbone.parameters()
    require(
        settings.external is None,
        "This run was trained with optimizer._target_, and nothing that a checkpoint names is ever instantiated.\n"
        "Pass optimizer=<a function of the parameters> to load_from_checkpoint.",
    )
    if settings.name == "muon":
        return Muon(weights, backbone.hidden_matrices(), settings.muon, bf16)
    return torch.optim.AdamW(weights, fused=True)


def set_hyperparameters(optimizer: Optimizer, settings: OptimizerSettings, step: int, steps: int) -> None:
    """Set before each step, as a checkpoint brings back values that a resumed run may have changed."""
    shared = {"betas": settings.betas, "eps": settings.eps, "weight_decay": settings.weight_decay}
    for group in optimizer.param_groups:
        group.update({key: value for key, value in shared.items() if key in group}, lr=settings.rate(step, steps))
        group["lr"] *= group.get("peak_lr", settings.lr) / settings.lr


def clip_gradients(optimizer: Optimizer, largest_norm: float) -> Tensor:
    """Returns the norm before clipping, which is the same on all ranks. If it is not finite, the step does nothing."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
    norm = nn.utils.get_total_norm([weight.grad for weight in weights], foreach=True)
    whole = norm.full_tensor() if isinstance(norm, DTensor) else norm
    if optimizer.defaults.get("fused"):
        # GradScaler's protocol. The optimizer divides by the scale as it reads each gradient, which spares a pass
        # over them all, and with the flag set it leaves weights and moments alone.
        scale = ((whole + 1e-6) / largest_norm).clamp(min=1) if largest_norm else None
        vars(optimizer).update(grad_scale=scale, found_inf=(~whole.isfinite()).float())
    elif not whole.isfinite():
        optimizer.zero_grad()
    elif largest_norm:
        nn.utils.clip_grads_with_norm_(weights, largest_norm, norm, foreach=True)
    return whole


class OptimizingModule(LightningModule):
    """The recipe's schedule drives the recipe's optimizer. One that a user makes or schedules is left as it is."""

    denoiser: Network
    rewards: Rewards | None
    make_optimizer: MakeOptimizer | None = None  # in place of the recipe's optimizer
    make_scheduler: MakeScheduler | None = None  # and of its schedule

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        self.scheduled: Optimizer | None = None
        self.schedule_steps = recipe.max_steps
        self.grad_norm: Tensor | None = None  # before clipping; None while a step's batches accumulate

    @property
    def bf16(self) -> bool:
        return self.trainer.precision == "bf16-mixed"

    def prepare_data(self) -> None:
        """Lightning's first hook, before it moves anything to the device."""
        require(
            self.trainer.strategy.root_device.type != "mps",
            "The Trainer has picked Apple's MPS, which lacks the float64 that draws and bounds need. "
            'Give it accelerator="cpu".',
        )

    def configure_optimizers(self) -> Any:
        settings = self.recipe.optimizer
        if self.make_optimizer is None:
            weights = [weight for name, weight in self.named_parameters() if not name.startswith("rewards.")]
            optimizer = build_optimizer(settings, self.denoiser, self.bf16, weights)
            if self.rewards is not None and self.rewards.critic is not None:
                own = [weight for weight in self.rewards.critic.parameters() if weight.requires_grad]
                optimizer.add_param_group({"params": own, "peak_lr": self.rewards.options.critic_lr})
        else:
            optimizer = self.make_optimizer(self.parameters())
        from_recipe = self.make_optimizer is None or settings.external is not None
        if from_recipe:
            set_hyperparameters(optimizer, settings, settings.warmup_steps, settings.warmup_steps)
        if self.make_scheduler is None:
            self.scheduled = optimizer if from_recipe else None
            return optimizer
        scheduler = self.make_scheduler(optimizer)
        config = scheduler if isinstance(scheduler, dict) else {"scheduler": scheduler, "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": config}

    def on_train_start(self) -> None:
        """A Trainer may be bound by time alone, or have data without a length. Then the recipe gives the steps."""
        trainer = self.trainer
        steps = trainer.max_steps if trainer.max_epochs == -1 else trainer.estimated_stepping_batches
        self.schedule_steps = int(steps) if 0 < steps < ENDLESS else self.recipe.max_steps

    def optimizer_zero_grad(self, *_: Any, **__: Any) -> None:
        """Lightning would zero after `training_step`, which has already added its first passes' gradients."""

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        if self.trainer.optimizers[0] is self.scheduled and not self.trainer.lr_scheduler_configs:
            set_hyperparameters(self.scheduled, self.recipe.optimizer, self.global_step, self.schedule_steps)
        optimizer.step(closure=optimizer_closure)
        self.zero_grad()

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """The Trainer's `gradient_clip_val` takes the place of `optimizer.clip`."""
        limit = self.recipe.optimizer.clip if gradient_clip_val is None else gradient_clip_val
        by_value = gradient_clip_algorithm == "value"
        self.grad_norm = clip_gradients(optimizer, 0 if by_value else limit)
        if by_value and limit:
            torch.nn.utils.clip_grad_value_(self.parameters(), limit)
