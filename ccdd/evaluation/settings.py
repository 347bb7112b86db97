"""The options of our own tasks and analyses. Importing this imports no torch, so a bad value is refused at once.

A task that samples has the field `sampler`, and its file in configs/task lists the sampler's options that it takes.
"""

import re
from dataclasses import dataclass, field, is_dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_type_hints

from pydantic import Field, NonNegativeInt, PositiveInt

from ccdd.backbones.architecture import Dispatch
from ccdd.common.errors import UserError, require
from ccdd.common.options import Bounded, NoOptions
from ccdd.common.registry import lookup
from ccdd.data.sources.files import TableOptions
from ccdd.models.settings import LikelihoodSettings

Match = Literal["exact", "contains", "number"]
Experiment = Literal["shots", "abstract", "flip", "position", "direction"]
Experiments = Annotated[list[Experiment], Field(min_length=1)]
Shots = Annotated[list[NonNegativeInt], Field(min_length=1)]
DataSet = Literal["ag_news", "sst2", "rotten_tomatoes", "mrpc", "rte", "qnli", "wnli", "words", "own"]


def axis(value: Any, name: str) -> list[Any]:
    """An option that is one value or a list, as a list without repeats."""
    require(value != [], f"{name} is an empty list. Give it at least one value.")
    return list(dict.fromkeys(value)) if isinstance(value, list) else [value]


def _require_single_values(sampler: dict[str, Any], *but: str) -> None:
    for name, value in sampler.items():
        require(name in but or not isinstance(value, list), f"{name} is a list, and this task takes one value of it.")


def _require_path(option: str, path: str | None) -> None:
    require(path is None or Path(path).expanduser().exists(), f"There is no {path}. Check {option}.")


@dataclass(frozen=True, kw_only=True)
class PerplexitySettings(LikelihoodSettings):
    draws: int = 4
    with_latents: bool = True  # also ppl_paper, which loads the encoder
    joint_bound: bool = False  # also nll_joint_bound, of tokens and latents together
    # also ppl_in_passes: the perplexity of sampling in so many passes, as in [1,2,4,8]
    passes: list[Annotated[int, Field(ge=1, le=4096)]] = field(default_factory=list)
    # for the zero-shot table: any of ptb, wikitext, lm1b, lambada, ag_news, pubmed and arxiv, and your own files
    corpora: list[str] | str | None = None
    folder: str | None = None  # local copies of the named corpora, a folder for each; null is the hub


@dataclass(frozen=True, kw_only=True)
class LayersSettings:
    limit: PositiveInt | None = 1024  # sequences; null is all


@dataclass(frozen=True, kw_only=True)
class SpeedSettings:
    # without a checkpoint: one or a list, also given as model=
    model: str | list[str] = field(default_factory=lambda: ["mdlm", "mdit", "mmdit", "moedit"])
    size: str | list[str] = "small"  # without a checkpoint: one or a list, also given as size=
    vocab_size: Annotated[int, Field(ge=8)] = 151_670  # without a checkpoint; the default is Qwen3's, with a mask
    train_batch: PositiveInt | None = None  # sequences; null makes 1,024 tokens on a CPU and 16,384 on a GPU
    sample_batch: PositiveInt | None = None  # sequences; null makes 512 tokens on a CPU and 4,096 on a GPU
    repeats: PositiveInt = 3  # timings, after one that is not counted
    baseline: bool = True  # also time logits at every position, without compiling or a fused optimizer
    compile: bool | Literal["auto"] = "auto"  # as trainer.compile
    experts: Dispatch | Literal["auto"] = "auto"  # as trainer.experts
    sampler: dict[str, Any]
    specs: list[tuple[str, Any]] = field(default_factory=list, metadata={"option": None})  # the untrained models
    block_length: Bounded | None = None  # without a checkpoint; a block model is also timed without its cache

    def __post_init__(self) -> None:
        _require_single_values(self.sampler)


@dataclass(frozen=True, kw_only=True)
class SweepSettings:
    judge: str | None = "openai-community/gpt2-large"  # any causal model, for gen_ppl; null goes without
    num_samples: Bounded  # for each cell and seed
    seeds: list[int] | int | None  # a list; null is `seed` alone
    sampler: dict[str, Any]  # a list is an axis; None is the checkpoint's own
    mauve: bool = False  # also MAUVE, on the judge's states; needs pip install 'ccdd[mauve]'
    # read the training text, for copied and non_words; auto does unless it is streamed or from the hub
    copied: bool | Literal["auto"] = "auto"
    copy_length: Bounded | None = None  # tokens in a row that count as copied; null is as many as make 50 bytes of text
    steer: str | list[str] | None = None  # example texts to write towards: a file, or a list of texts
    away: str | list[str] | None = None  # and to write away from

    def __post_init__(self) -> None:
        for name, value in {"seeds": self.seeds, **self.sampler}.items():
            axis(value, name)
        if self.mauve:
            require(self.judge, "MAUVE compares texts by the judge's states. Set task.judge, or leave out task.mauve.")
            require(find_spec("mauve"), "task.mauve needs another package: pip install 'ccdd[mauve]'.")


@dataclass(frozen=True, kw_only=True)
class PuzzlesSettings:
    split: Literal["test", "valid"] = "test"  # valid is for tuning
    limit: PositiveInt | None = None  # problems; null is all
    shots: NonNegativeInt = 3  # the examples that an outside model is shown
    sampler: dict[str, Any]
    ablations: bool = False  # also solve with the latent, and the memory, dropped or swapped for another problem's

    def __post_init__(self) -> None:
        axis(self.sampler["steps"], "steps")
        _require_single_values(self.sampler, "steps")


@dataclass(frozen=True, kw_only=True)
class RepliesSettings:
    limit: PositiveInt | None = None  # held-out replies, drawn at random by `seed`; null is all
    draws: Bounded = 16  # noise draws for each reply
    generated: NonNegativeInt | None = None  # how many of those replies are also generated; null is all, and 0 is none
    new_tokens: Bounded | None = None  # the most that a generated reply takes; null is the rest of its row
    # a regular expression, as in '#### (.*)': only its last match, or that match's group, has to agree
    pattern: str | None = None
    sampler: dict[str, Any]

    def __post_init__(self) -> None:
        _require_single_values(self.sampler)
        try:
            groups = re.compile(self.pattern or "").groups
        except re.error as error:
            raise UserError(f"task.pattern is not a regular expression: {error}. Check its brackets.") from None
        require(groups <= 1, f"task.pattern has {groups} groups. Keep one, and write the others as (?:...).")


@dataclass(frozen=True, kw_only=True)
class LmEvalSettings:
    tasks: list[str] | str | None = None  # lm-eval's names: one, or a list
    include_path: str | None = None  # a folder of your own task files
    limit: PositiveInt | None = None  # examples of each task; null is all
    num_fewshot: NonNegativeInt | None = None  # examples in each prompt; null is the task's own
    new_tokens: Bounded | None = None  # to generate; null is the task's own
    draws: Bounded = 128  # noise draws for a diffusion model's likelihood
    run_code: bool = False  # allow tasks that run generated code, which lm-eval does without a sandbox
    sampler: dict[str, Any]

    def __post_init__(self) -> None:
        require(self.tasks, "Name lm-eval's tasks, such as 'task.tasks=[arc_easy,lambada_openai]'.")
        folder = self.include_path
        require(folder is None or Path(folder).expanduser().is_dir(), f"task.include_path={folder} is not a folder.")
        _require_single_values(self.sampler)


@dataclass(frozen=True, kw_only=True)
class ProbingSettings(TableOptions):
    """What `task=probe` and its callback share. The task has larger defaults for some."""

    # null is own with a file, and the run's own puzzles without
    benchmark: Literal["puzzles", "json", "gsm8k", "mbpp", "arc", "own"] | None = None
    file: str | None = None  # the benchmark's rows, in place of the hub's; for own, `prompt` and `answer`
    match: Match = "exact"  # own: how a reply is compared with the answer
    run_code: bool = False  # mbpp: allow the generated code to be run
    limit: PositiveInt | None = 256  # problems; null is all
    # null is the paper's length for an outside model, and the rest of the window for ours
    new_tokens: PositiveInt | None = None
    # the steps to read, from 0; null is 0, 1, 4, 16, 32, 64 and 127 of 128, scaled
    capture: list[NonNegativeInt] | None = None
    regions: Literal[1, 2, 4] = 1  # parts of the answer, whose states are pooled apart
    components: PositiveInt = 64  # of the PCA
    shuffles: NonNegativeInt = 1  # permutations of the labels, for the control

    @property
    def benchmark_name(self) -> str:
        """The benchmark's name, also where it is left to follow from `file`."""
        return self.benchmark or ("own" if self.file else "puzzles")

    def require_problems(self, section: str) -> None:
        """`section` is where the command has these options: task or probe."""
        require(
            self.benchmark_name != "mbpp" or self.run_code,
            "MBPP is graded by running the code that the model writes, with your rights and no real sandbox.\n"
            f"Read docs/probing.md on what that risks, then allow it with {section}.run_code=true.",
        )
        require(
            self.benchmark_name != "own" or self.file,
            f"{section}.benchmark=own needs {section}.file: a JSONL or CSV file with `prompt` and `answer`.",
        )

    def require_capture_within(self, steps: int) -> None:
        require(
            self.capture is None or (self.capture and max(self.capture) < steps),
            f"capture is {self.capture}, but this sampler's steps run from 0 to {steps - 1}.",
        )


@dataclass(frozen=True, kw_only=True)
class ProbeOptions(ProbingSettings):
    """The callback's options."""

    every: PositiveInt | None = None  # probe the hidden states during training, at this interval of steps; null is off


@dataclass(frozen=True, kw_only=True)
class ProbeTaskSettings(ProbingSettings):
    limit: PositiveInt | None = None
    regions: Literal[1, 2, 4] = 4
    shuffles: NonNegativeInt = 3
    controls: bool = True  # also the length, confidence, surface, region and seed controls
    ar: str | None = None  # a causal model, for the last-token control
    best_of: PositiveInt = 5  # seeds to choose among; each costs a generation, unless the sampler is deterministic
    # of the simulated exit
    thresholds: list[Annotated[float, Field(ge=0.5, lt=1)]] = field(default_factory=lambda: [0.6, 0.7, 0.8, 0.9])
    max_lost: Annotated[float, Field(ge=0, lt=1)] = 0.05  # the share of right answers that the saved probe may give up
    live: NonNegativeInt = 0  # problems that no probe sees, on which the saved probes are tried
    repeats: PositiveInt = 2  # of that timing; the shortest counts
    jobs: PositiveInt | None = None  # processes that fit probes; null is one for each core
    sampler: dict[str, Any]
    combined: bool = True  # also probe confidence, alone and with states
    # puzzles: valid fits the probes on the validation problems, and leaves the test problems to `live`
    split: Literal["test", "valid"] = "test"

    def __post_init__(self) -> None:
        self.require_problems("task")
        require(
            self.split == "test" or self.benchmark_name == "puzzles",
            "Only puzzles have a task.split=valid. Leave it out.",
        )
        _require_path("task.file", self.file)
        _require_single_values(self.sampler)
        if self.sampler.get("steps"):
            self.require_capture_within(self.sampler["steps"])


@dataclass(frozen=True, kw_only=True)
class IclSettings(TableOptions):
    """What `task=icl` and its callback share. The task has larger defaults for some."""

    # which studies to run
    experiments: Experiments = field(default_factory=lambda: ["abstract", "flip", "position", "direction"])
    limit: PositiveInt | None = 32  # questions in each condition; null is all
    # the numbers of examples, for shots and abstract
    shots: Shots = field(default_factory=lambda: [8])
    examples: Annotated[int, Field(ge=2)] = 32  # in a whole prompt of flip, position and direction
    points: PositiveInt = 4  # evenly spaced shot counts, or switch points, in those three
    seeds: PositiveInt = 1  # for each shape of position
    datasets: list[DataSet] | None = None  # for shots; null is the seven public ones, or your file
    # for flip and direction; null is your file, else rotten_tomatoes (during training, words unless `folder` has it)
    binary: DataSet | None = None
    folder: str | None = None  # local copies, a folder for each data set; null is the hub
    file: str | None = None  # your own labelled rows
    text_columns: list[str | int] | str | int = "text"  # of the file: one, or a list
    label_column: str | int = "label"  # of the file
    labels: list[str | int] | None = None  # other names for your labels, in their alphabetical order

    def __post_init__(self) -> None:
        require(self.examples % 2 == 0, f"examples is {self.examples}. The label flip needs an even number.")
        require(self.file or "own" not in [*(self.datasets or []), self.binary], "The data set `own` needs a `file`.")
        require(self.file or self.labels is None, "`labels` renames the labels of your own `file`. Give one.")
        chosen = set(self.experiments)
        in_shots = "shots" in chosen and "own" in (self.datasets or ["own"])
        used = in_shots or (chosen & {"flip", "direction"} and self.binary in (None, "own"))
        require(used or not self.file, "No experiment reads `file`. It serves shots, flip and direction, as `own`.")


@dataclass(frozen=True, kw_only=True)
class IclOptions(IclSettings):
    """The callback's options."""

    # measure in-context learning during training, at this interval of steps; null is off
    every: PositiveInt | None = None


@dataclass(frozen=True, kw_only=True)
class IclTaskSettings(IclSettings):
    experiments: Experiments = field(default_factory=lambda: list(get_args(Experiment)))
    limit: PositiveInt | None = 1000
    shots: Shots = field(default_factory=lambda: [1, 2, 4, 8, 16, 32])
    examples: Annotated[int, Field(ge=2)] = 100
    points: PositiveInt = 10
    seeds: PositiveInt = 5
    fit: bool = False  # use fewer examples where they do not fit the window, instead of stopping

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_path("task.file", self.file)
        _require_path("task.folder", self.folder)


@dataclass(frozen=True)
class ScalingSettings:
    """The bound against the arithmetic of training, with a fitted power law for each method."""

    draws: Bounded = 4  # noise draws for each sequence
    limit: PositiveInt | None = None  # sequences, drawn at random by `seed`; null is all


@dataclass(frozen=True, kw_only=True)
class SteeringSettings(TableOptions):
    file: str | None = None  # labelled texts: the examples, and what the classifier learns from
    text_columns: list[str | int] | str | int = "text"  # of the file: one, or a list
    label_column: str | int = "label"  # of the file
    # how many examples steer at once
    examples: Annotated[list[Bounded], Field(min_length=1)] = field(default_factory=lambda: [1, 4, 16])
    sets: Bounded = 8  # different sets of examples for each label
    num_samples: Bounded  # for each set
    away: bool = False  # also steer away from as many examples of each other label
    bias: list[float] = field(default_factory=lambda: [0.5, 1, 1.5, 2, 2.5])  # the strengths of the word-count baseline
    shift: list[float] = field(default_factory=lambda: [0.1, 0.2, 0.3])  # and of the hidden-state baseline
    judge: str | None = SweepSettings.judge  # any causal model, for gen_ppl; null goes without
    sources: NonNegativeInt = 192  # texts that `like` varies; 0 leaves that out
    embedder: str = "sentence-transformers/all-MiniLM-L6-v2"  # tells which of those a variation is nearest to
    sampler: dict[str, Any]

    def __post_init__(self) -> None:
        require(self.file, "Give labelled texts, as in task.file=news.csv task.label_column=label.")
        _require_path("task.file", self.file)
        _require_single_values(self.sampler, "guidance", "variation")


BUILT_IN: dict[str, type] = {
    "perplexity": PerplexitySettings,
    "curves": NoOptions,
    "layers": LayersSettings,
    "speed": SpeedSettings,
    "sweep": SweepSettings,
    "puzzles": PuzzlesSettings,
    "replies": RepliesSettings,
    "lm_eval": LmEvalSettings,
    "probe": ProbeTaskSettings,
    "icl": IclTaskSettings,
    "scaling": ScalingSettings,
    "steering": SteeringSettings,
}


def settings_class(task: str) -> type:
    """The annotation of the task's `settings` argument. For one of ours it is known without importing the task."""
    require(task, "The task's config file gives no name. Add a line `name: <the name that it is registered under>`.")
    if task in BUILT_IN:
        return BUILT_IN[task]
    hints = get_type_hints(lookup("task", task, "task.name"))
    require(
        is_dataclass(hints.get("settings")),
        f"The task {task!r} must be a function of (job, settings), with `settings` annotated by a dataclass.",
    )
    return hints["settings"]
