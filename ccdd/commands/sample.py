"""`ccdd sample`. Torch is imported only once the options have been checked."""

import json
import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import PositiveInt

from ccdd.commands.outputs import DeviceOptions, EncoderLocation, SamplingOptions, on_devices, output_folder
from ccdd.common.errors import require
from ccdd.common.options import PRECISIONS, Bounded
from ccdd.common.storage import fresh_path, write_text
from ccdd.data.sources.reader import Prompt, read_prompts
from ccdd.models.location import Location
from ccdd.options.layers import Request
from ccdd.sampling.settings import Sampler

if TYPE_CHECKING:
    from ccdd.evaluation.probing.live import SavedProbe
    from ccdd.models.generate import Sample
    from ccdd.models.model import Model

log = logging.getLogger(__name__)
SHOWN = 16  # samples on the terminal and on the trajectory page
CONDITIONS = ("steer", "away", "like", "negative_prompt")


@dataclass(frozen=True, kw_only=True)
class Settings(DeviceOptions, SamplingOptions):
    num_samples: Bounded = 4  # for each prompt
    prompt: str | None = None  # a text to continue, taken word for word
    # a prompt on each line, or the column text, prompt or question of a JSON, CSV or Parquet file
    prompt_file: str | None = None
    # example texts to write towards: a file with one on each line or in the column text, or a list of texts
    steer: str | list[str] | None = None
    away: str | list[str] | None = None  # example texts to write away from, in the same forms
    like: str | None = None  # a text to vary, taken word for word
    negative_prompt: str | None = None  # stands for the prompt in the pass that prompt_guidance guides away from
    encoder: EncoderLocation
    encoding: str = "utf-8"  # of prompt_file, steer and away
    template: str | None = None  # text with gaps: "the {2} sat on {3}" asks for 2 tokens and then 3
    length: Bounded | None = None  # tokens, the prompt's included; null is the model's window, and more slides it
    new_tokens: Bounded | None = None  # in place of length: tokens after the prompt; an outside model's default is 128
    probe: str | None = None  # the probe.json of task=probe, which gives up hopeless samples
    trajectory: bool = False  # also write trajectory.html, which plays the denoising
    batch_size: PositiveInt = 64  # changes no draw, though rounding can tip a close one
    output_dir: str | None = None  # null is outputs/sample-<hash of the settings>

    def __post_init__(self) -> None:
        super().__post_init__()
        for names in (("prompt", "prompt_file", "template"), ("template", "length", "new_tokens")):
            given = [name for name in names if getattr(self, name) is not None]
            require(len(given) <= 1, f"{' and '.join(given)} exclude each other. Give one.")


def _require_as_calibrated(probe: "SavedProbe", settings: Settings, questions: list[str]) -> None:
    require(questions, "A probe judges answers to questions like its own. Give them as prompt or prompt_file.")
    calibrated = asdict(probe.sampler) | {"new_tokens": probe.form.new_tokens, "chat": probe.form.chat, "length": None}
    calibrated |= dict.fromkeys(CONDITIONS)
    for name, value in calibrated.items():
        require(
            (vars(settings) | settings.sampler)[name] in (None, "auto", {}, value),
            f"The probe was calibrated with {name}={json.dumps(value)}. Leave out {name}, or fit another probe.",
        )


def _draw(settings: Settings, location: Location, prompts: list[str]) -> tuple["Model", Sampler, list["Sample"]]:
    from ccdd.formats.loading import open_model
    from ccdd.models.steering import plan

    drawing = (settings.seed, settings.batch_size, SHOWN if settings.trajectory else 0)
    if settings.probe is None:
        model = open_model(location, settings.loading(), settings.chat)
        model.encoder_name = settings.encoder.name
        options = {name: getattr(settings, name) for name in (*CONDITIONS, "encoding", "length", "new_tokens")}
        canvases, sampler = plan(
            model, settings.num_samples, prompts or None, settings.template, **options, **settings.sampler
        )
        return model, sampler, model.sample(canvases, sampler, *drawing, progress=True)

    # Imported here, since scikit-learn is slow to import and seldom needed.
    from ccdd.evaluation.probing.live import SavedProbe, canvases_for, sample_selectively

    probe = SavedProbe.read(settings.probe)
    _require_as_calibrated(probe, settings, prompts)
    model = open_model(location, settings.loading(), probe.form.chat)
    canvases = [canvas for canvas in canvases_for(model, probe, prompts) for _ in range(settings.num_samples)]
    return model, probe.sampler, sample_selectively(model, probe, canvases, *drawing)


def _sample_into_folder(
    settings: Settings, config: dict[str, Any], folder: Path, location: Location, prompts: list[Prompt]
) -> None:
    from ccdd.evaluation.tables import printable
    from ccdd.evaluation.trajectory import write_trajectory

    model, sampler, samples = _draw(settings, location, [prompt.text for prompt in prompts])
    own_count = model.spec.method.planned_passes(sampler) is None
    steps = "" if own_count else f"{sampler.steps} steps, "
    source = {"checkpoint": model.path, "step": model.step, "weights": model.weights, "chat": bool(model.chat)}
    source["precision"] = PRECISIONS[model.bf16]
    lines = []
    for sample in samples:
        line: dict[str, Any] = {"text": sample.text, "completion": sample.completion}
        line |= {"nfe": sample.nfe, "index": sample.index}
        if settings.probe is not None:
            line |= {"stopped": sample.stopped} | ({"text": "", "completion": ""} if sample.stopped else {})
        if prompts:
            prompt = prompts[sample.index // settings.num_samples]
            line = prompt.columns | line | {"prompt": prompt.text}
        lines.append(line)
    path = fresh_path(folder / "samples.jsonl")
    # Escaped to ASCII, since some readers also break lines at U+0085 and U+2028.
    write_text(path, "".join(json.dumps(line) + "\n" for line in lines))
    write_text(
        fresh_path(folder / "sampling.json"), json.dumps({**config, **source, **asdict(sampler)}, indent=2) + "\n"
    )
    if settings.trajectory:
        title = f"{model.path}: {steps}reveal={sampler.reveal}, guidance={sampler.guidance}"
        write_trajectory(page := fresh_path(folder / "trajectory.html"), samples, model.spec.tokenizer, title)
        log.info(f"{page} plays the denoising.")
    for sample in samples[:SHOWN]:
        print(f"[{sample.index}] {'(given up)' if sample.stopped else printable(sample.text.strip())}\n")
    passes = sum(sample.nfe for sample in samples) / len(samples)
    log.info(f"{len(samples)} samples in {path}: {steps}{passes:.1f} network passes each.")
    if settings.probe is not None:
        log.info(f"The probe gave up {sum(sample.stopped for sample in samples)} of them.")


def sample(request: Request) -> None:
    config = request.merge().config
    settings, folder = Settings.of(config), output_folder(config, "sample")
    prompts = [] if settings.prompt is None else [Prompt(settings.prompt, {})]
    if settings.prompt_file is not None:
        prompts = read_prompts(settings.prompt_file, settings.encoding)
    location = settings.locate("sample from")
    with on_devices(settings, folder) as own_folder:
        _sample_into_folder(settings, config, own_folder, location, prompts)
