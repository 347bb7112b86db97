"""The values of the `model` option."""

from torch import Tensor

from ccdd.data.batch import Batch
from ccdd.diffusion.objective import Losses
from ccdd.modules.base import DiffusionModule


class MDLM(DiffusionModule):
    """Masked diffusion on tokens alone."""


class GIDD(DiffusionModule):
    """Tokens alone, under a mixture of mask and uniform noise."""


class AR(DiffusionModule):
    """The autoregressive baseline."""

    backbone = "ar"
    decoding = "causal"


class Looped(DiffusionModule):
    """The looped transformer, which writes a whole answer at once."""

    backbone = "looped"
    decoding = "looped"


class JointModule(DiffusionModule):
    has_latents = True

    def statistics(self, losses: Losses, batch: Batch) -> dict[str, Tensor | float]:
        latents = {"latent_loss": losses.latents.detach(), "latent_error": losses.latent_error}
        return super().statistics(losses, batch) | {name: value / batch.step_real for name, value in latents.items()}


class MDiT(JointModule):
    """One stream, to which the latent is added."""


class MMDiT(JointModule):
    """Two streams with cross-attention."""

    backbone = "mmdit"


class MoEDiT(JointModule):
    """Two streams with shared attention and routed experts."""

    backbone = "moedit"

    def statistics(self, losses: Losses, batch: Batch) -> dict[str, Tensor | float]:
        assert losses.routing is not None
        assignments = 2 * batch.step_real * self.spec.architecture.active_experts
        routing = {"balance_loss": losses.balance.detach() / batch.step_real}
        return super().statistics(losses, batch) | routing | {"expert_load": losses.routing.load / assignments}


class Continuous(JointModule):
    """Diffusion on the latents alone. The tokens stay masked, and are read off in the last step."""

    latents_only = True


MODULES: dict[str, type[DiffusionModule]] = {
    module.__name__.lower(): module for module in (MDLM, GIDD, MDiT, MMDiT, MoEDiT, Continuous, AR, Looped)
}
