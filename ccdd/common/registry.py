"""Parts by name. Configs and stored files hold names, and a name is only ever looked up here, never imported."""

import importlib
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, TypeVar

from ccdd.common.errors import explained, require

Kind = Literal["method", "reward", "backbone", "objective", "schedule", "encoder", "source", "reveal", "puzzle", "task"]
Part = TypeVar("Part")

_REVEAL_RULES = (
    *("ancestral", "even", "random", "confidence", "margin", "entropy", "block", "remask"),
    *("spread", "threshold", "entropy_bound"),
    *("llada", "dream", "dream_confidence", "dream_margin", "dream_random"),
)
# Where our own parts register themselves. Each module is imported when its part is first wanted, so that a name can
# be checked without waiting for torch.
_BUILT_IN: dict[Kind, dict[str, str]] = {
    "method": {
        **dict.fromkeys(("mdlm", "gidd"), "methods.masked"),
        **dict.fromkeys(("mdit", "mmdit", "moedit", "continuous"), "methods.ccdd"),
        **dict.fromkeys(("ar", "looped"), "methods.direct"),
    },
    "reward": dict.fromkeys(("critic", "puzzle", "answer"), "callbacks.rewards"),
    "backbone": {
        **{name: f"backbones.{name}" for name in ("dit", "mmdit", "moedit")},
        **dict.fromkeys(("ar", "looped"), "backbones.dit"),
    },
    "objective": {
        "denoising": "methods.objective",
        "loops": "methods.direct",
        **{name: f"methods.{name}" for name in ("jumps", "rollout")},
    },
    "schedule": {"lagged": "diffusion.schedule"},
    "encoder": {"lookup": "encoders.base"} | {name: f"encoders.{name}" for name in ("contextual", "counted")},
    "source": {
        **{name: f"data.sources.{name}" for name in ("text", "hub")},
        **dict.fromkeys(("stories", "few_shot", "grids", "random"), "data.synthetic"),
        "puzzle": "puzzles.source",
    },
    "reveal": dict.fromkeys(_REVEAL_RULES, "sampling.rules"),
    "puzzle": {name: f"puzzles.{name}" for name in ("countdown", "sat", "sudoku")},
    "task": {
        **{name: f"evaluation.{name}" for name in ("curves", "layers", "perplexity", "puzzles", "replies")},
        **{name: f"evaluation.{name}" for name in ("scaling", "speed", "steering")},
        **{name: f"evaluation.{name}.task" for name in ("icl", "lm_eval", "sweep")},
        "probe": "evaluation.probing.task",
    },
}
_PARTS: dict[tuple[Kind, str], Any] = {}


def _origin(part: Any) -> str:
    return f"{getattr(part, '__module__', '?')}.{getattr(part, '__qualname__', '?')}"


def register(kind: Kind, name: str) -> Callable[[Part], Part]:
    """A decorator that makes a part available under `name`. docs/extending.md says what each kind must be."""
    require(kind in _BUILT_IN, f"There is no kind of part named {kind!r}. Choose from {', '.join(_BUILT_IN)}.")
    require(isinstance(name, str) and name.isidentifier(), f"{name!r} cannot name a {kind}. Use letters, digits and _.")

    def add(part: Part) -> Part:
        if name in _BUILT_IN[kind]:
            ours = _origin(part).startswith("ccdd.") and (kind, name) not in _PARTS
            require(ours, f"{name!r} is a built-in {kind}. Choose another name.")
        # The same definition may run twice, as a notebook's cell does.
        earlier = _origin(_PARTS.get((kind, name), part))
        require(earlier == _origin(part), f"The {kind} {name!r} is already {earlier}. Choose another name.")
        _PARTS[kind, name] = part
        if kind in ("source", "encoder"):  # whose instances store their name
            part.kind = name  # type: ignore[attr-defined]
        return part

    return add


def names(kind: Kind) -> list[str]:
    """The built-in names, then those of plug-ins."""
    return list(dict.fromkeys([*_BUILT_IN[kind], *(name for other, name in _PARTS if other == kind)]))


def require_registered(kind: Kind, name: object, option: str | None = None) -> None:
    """Imports nothing. `option` is the setting that gave the name."""
    cause = f"{option} is {name!r}." if option else f"There is no {kind} named {name!r}."
    require(
        name in names(kind),
        f"{cause} Choose from {', '.join(names(kind))}.\n"
        "If it comes from a plug-in, add 'plugins=[its_module]' to the command, or import that module in Python first.",
    )


def lookup(kind: Kind, name: str, option: str | None = None) -> Any:
    require_registered(kind, name, option)
    if (kind, name) not in _PARTS:
        importlib.import_module(f"ccdd.{_BUILT_IN[kind][name]}")
    return _PARTS[kind, name]


def subclass(kind: Kind, name: str, base: type[Part], option: str | None = None) -> type[Part]:
    """`lookup`, for a part that has to derive from `base` and define its abstract methods."""
    part, ours = lookup(kind, name, option), f"ccdd.{base.__name__}"
    require(isinstance(part, type) and issubclass(part, base), f"The {kind} {name!r} must be a subclass of {ours}.")
    missing = ", ".join(sorted(getattr(part, "__abstractmethods__", ())))
    require(not missing, f"The {kind} {name!r} lacks these methods of {ours}: {missing}. Define them.")
    return part


def name_of(kind: Kind, part: Any) -> str:
    """The name that a stored file gives this part."""
    found = [name for (other, name), known in _PARTS.items() if other == kind and _origin(known) == _origin(part)]
    require(found, f"{_origin(part)} must be registered before it can be stored: @ccdd.register({kind!r}, 'a_name').")
    return found[0]


def import_plugins(modules: Iterable[str]) -> None:
    """Import the modules that the user's command names, from the installed packages or the working folder."""
    for module in modules:
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        fix = "Give a module's name, without .py. Install what is missing, or run the command from its folder."
        with explained(f"The plug-in {module} cannot be imported", fix, ModuleNotFoundError):
            importlib.import_module(module)
