"""Objects that the user's own config names by Hydra's `_target_`. Nothing from a checkpoint is ever passed here."""

from functools import partial
from typing import Any, TypeVar

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from ccdd.common.errors import UserError, first_line, require
from ccdd.training.extensions import TARGET

Built = TypeVar("Built")


def instantiated(options: dict[str, Any], key: str, kind: type[Built], *arguments: Any) -> Built:
    """`key` is where `options` stand in the config, and `kind` is what they must give."""
    try:
        built = instantiate(options, *arguments, _convert_="all")
    except InstantiationException as error:
        raise UserError(
            f"{key} cannot be made from {options[TARGET]}: {first_line(error.__cause__ or error)}\n"
            "Check the class's path and its arguments. For a module in the working folder, add 'plugins=[its_name]'."
        ) from error
    require(isinstance(built, kind), f"{key}.{TARGET} is {options[TARGET]}. Name a subclass of {kind.__name__}.")
    return built


def optimizer_maker(options: dict[str, Any] | None) -> Any:
    """A function of the parameters, or None. It is tried on one weight, so that a mistake shows before the run."""
    import torch

    if options is None:
        return None
    make = partial(instantiated, options, "optimizer", torch.optim.Optimizer)
    make(iter([torch.nn.Parameter(torch.zeros(2, 2))]))
    return make
