"""The values of the `model` option. modules/settings.py says what each is made of."""

from ccdd.modules.base import DiffusionModule


class MDLM(DiffusionModule):
    """Masked diffusion on tokens alone."""

    name = "mdlm"


class GIDD(DiffusionModule):
    """Tokens alone, under a mixture of mask and uniform noise."""

    name = "gidd"


class AR(DiffusionModule):
    """The autoregressive baseline."""

    name = "ar"


class Looped(DiffusionModule):
    """The looped transformer, which writes a whole answer at once."""

    name = "looped"


class MDiT(DiffusionModule):
    """CCDD in one stream, to which the latent is added."""

    name = "mdit"


class MMDiT(DiffusionModule):
    """CCDD in two streams with cross-attention."""

    name = "mmdit"


class MoEDiT(DiffusionModule):
    """CCDD in two streams with shared attention and routed experts."""

    name = "moedit"


class Continuous(DiffusionModule):
    """Diffusion on the latents alone. The tokens stay masked, and are read off in the last step."""

    name = "continuous"


MODULES = {module.name: module for module in (MDLM, GIDD, MDiT, MMDiT, MoEDiT, Continuous, AR, Looped)}
