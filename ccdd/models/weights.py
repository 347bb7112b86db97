"""Strict loading: every weight of a network comes from the file, and every weight of the file is used."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ccdd.common.errors import UserError, first_line, require


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def refuse_misfits(
    name: str,
    missing: Collection[str] = (),
    extra: Collection[str] = (),
    shapes: Mapping[str, tuple[Sequence[int], Sequence[int]]] | None = None,
) -> None:
    """`shapes` holds the shape found and the shape wanted."""
    wrong = [f"{key} is {list(found)}, not {list(wanted)}" for key, (found, wanted) in (shapes or {}).items()]
    problems = {"It lacks": missing, "Nothing takes": extra, "The shape of": wrong}
    lines = [f"{start} {_some(names)}." for start, names in problems.items() if names]
    require(not lines, "\n".join([f"The weights in {name} do not fit its architecture.", *lines]))


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except PermissionError:
        raise
    except Exception as error:  # damage can surface as almost any error of the unpickler
        raise UserError(f"{path} is cut off or damaged ({first_line(error)}).\nCopy it again.") from error


def take_under(prefix: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Takes the tensors whose names start with `prefix` out of `state`, and returns them without it."""
    return {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}


def load_strictly(network: nn.Module, state: Mapping[str, Tensor], name: str, assign: bool = True) -> None:
    wanted = network.state_dict()
    shapes = {key: (state[key].shape, wanted[key].shape) for key in wanted.keys() & state.keys()}
    wrong = {key: pair for key, pair in shapes.items() if pair[0] != pair[1]}
    refuse_misfits(name, wanted.keys() - state.keys(), state.keys() - wanted.keys(), wrong)
    network.load_state_dict({key: value.to(wanted[key].dtype) for key, value in state.items()}, assign=assign)
