"""From a model's name and its options to its method."""

from typing import Any

from ccdd.common.errors import require
from ccdd.common.options import validated
from ccdd.common.registry import lookup
from ccdd.diffusion.schedule import Schedule
from ccdd.diffusion.tokens import TokenProcess
from ccdd.methods.base import Method
from ccdd.methods.blocks import Blocks
from ccdd.methods.ccdd import CCDD, TwoStreams, WithExperts
from ccdd.methods.direct import Looped, LoopOptions, VaryingLoops
from ccdd.methods.jumps import JumpOptions, Jumps
from ccdd.methods.masked import Masked
from ccdd.methods.objective import Objective
from ccdd.methods.rollout import Rollout, RolloutCCDD, RolloutOptions
from ccdd.methods.uniform import Uniform, UniformCCDD


def method_class(name: str) -> type[Method]:
    found = lookup("method", name, "model.name")
    require(
        isinstance(found, type) and issubclass(found, Method),
        f"What is registered as the method {name} is not one. Register a subclass of ccdd.Method.",
    )
    return found


def _variant(name: str, tokens: TokenProcess, objective: Objective | None, in_blocks: bool) -> type[Method]:
    """The class for `model`, `noise` and `loss.name` together."""
    own = method_class(name)
    joint = own in (CCDD, TwoStreams, WithExperts)
    if isinstance(objective, JumpOptions | RolloutOptions):
        loss = "jumps" if isinstance(objective, JumpOptions) else "rollout"
        require(joint or loss == "rollout", f"loss.name=jumps needs a latent beside masks, which model={name} lacks.")
        require(
            (joint or own is Masked) and tokens.masks_only,
            f"loss.name={loss} is for mdlm, mdit, mmdit and moedit, with noise=mask.",
        )
        require(not in_blocks, f"loss.name={loss} works on whole rows. Set block_length=null, or change it.")
        return Jumps if loss == "jumps" else RolloutCCDD if joint else Rollout
    require(own is Looped or not isinstance(objective, LoopOptions), "loss.name=loops is for model=looped.")
    lacking = f"needs a method that diffuses its tokens, which model={name} lacks. Change one of them."
    require(not in_blocks or issubclass(own, Masked), f"block_length {lacking}")
    if not tokens.masks_only:
        require(joint or own is Masked, f"noise={tokens.noise} {lacking}")
        return UniformCCDD if joint else Uniform
    return VaryingLoops if isinstance(objective, LoopOptions) else own


def build_method(
    name: str,
    tokens: TokenProcess,
    schedule: Schedule | None = None,
    objective: Objective | None = None,
    options: dict[str, Any] | None = None,
    block_length: int | None = None,
) -> Method:
    named, variant = method_class(name), _variant(name, tokens, objective, bool(block_length))
    method = variant(tokens, schedule, objective, validated(named.Options, options or {}, "method.options."))
    method.backbone = named.backbone
    return Blocks(method, block_length) if block_length else method
