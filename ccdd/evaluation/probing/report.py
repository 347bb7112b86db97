"""A probing study's tables and figure, on the terminal and as one page."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import numpy as np

from ccdd.evaluation.job import Job, Run
from ccdd.evaluation.plots import draw, panels, plain, save
from ccdd.evaluation.tables import Table, print_table, tabulate, write_page

STREAMS = {"tokens": "hidden states", "latents": "latent stream", "latent": "the latent"}
CONTROLS = {
    "output_length": "predicting a long answer instead",
    "length_matched": "right and wrong answers of like length",
    "prompt_length_matched": "right and wrong answers with prompts of like length",
    "shallow": "the finished text's length and markers",
    "letter": "the chosen letter alone",
    "entropy_regression": "entropy and largest probability, by region",
    "entropy": "the masks' mean entropy",
    "max_probability": "the masks' mean largest probability",
    "regions_1": "the regions averaged into one",
    "regions_2": "two regions, side by side",
    "regions_4": "four regions, side by side",
    "ar_diffusion_labels": "an AR model's last prompt token, for this model's success",
    "ar_own_labels": "the same, for its own success",
}
AUCS = ("auc_nested", "auc_shuffled", "auc_best", "auc_shuffled_best")
SELECTIVE = ("saved_on_failures:.1%", "saved_on_any_exit:.1%", "skipped:.1%", "correct_lost:.1%", "accuracy:.1%")
LIVE = ("steps", "stopped", "passes", "correct", "passes_saved:.1%", "correct_lost:.1%", "seconds:.2f")


def _named(key: str, parts: dict[str, Run], **common: str) -> list[Run]:
    return [common | {key: name} | figures for name, figures in parts.items()]


def _tables(run: Run) -> Iterator[Table]:
    title = f"{run['checkpoint']}: {run['problems']} problems of {run['benchmark']}"
    yield tabulate(title, [run], "accuracy:.1%", "accuracy_their_grader:.1%", "unreadable", "grader_version", "skipped")
    if "streams" in run:
        streams = run["streams"].items()
        rows = [row for name, own in streams for row in _named("step", {"any": own} | own["by_step"], stream=name)]
        yield tabulate("The paper's probe, with 95% intervals", rows, "stream", "step", *AUCS, "layer")
        signals = {"probe": run["selective"], **run.get("selective_baselines", {})}
        rows = [row for name, own in signals.items() for row in _named("threshold", own, signal=name)]
        title = f"Selective generation, simulated. Always guessing the majority is {run['majority']:.1%} accurate"
        yield tabulate(title, rows, "signal", "threshold", *SELECTIVE)
    if "combined" in run:
        rows = _named("step", {"any": run["combined"]} | run["combined"]["by_step"])
        title = "What hidden states add to confidence: nested AUCs, with 95% intervals"
        yield tabulate(title, rows, "step", "auc_confidence", "auc_combined", "auc_gain:+.3f")
    if "controls" in run:
        rows = [
            row | {"probes": row.get("skipped", CONTROLS[row["control"]])} for row in _named("control", run["controls"])
        ]
        yield tabulate("Controls", rows, "control", "auc", "auc_best", "examples", "probes")
    if "best_of" in run:
        shares = (f"{key}:.1%" for key in ("accuracy_mean", "accuracy_picked", "accuracy_oracle", "gain_stderr"))
        yield tabulate("The probe's pick among seeds", [run["best_of"]], "seeds", "step", *shares, "skipped")
    if "live" in run:
        title = (
            f"Live exit on {run['live']['problems']} other problems, calibrated to lose {run['probe']['max_lost']:.1%}"
        )
        yield tabulate(title, _named("way", run["live"]["ways"]), "way", *LIVE)


def _heatmap(panel: Any, run: Run, name: str, top: float) -> None:
    """Each cell is its best region's AUC."""
    aucs, steps = np.max(run["streams"][name]["auc"], axis=2).T, run["captured"]
    image = panel.imshow(aucs, origin="lower", aspect="auto", vmin=0.5, vmax=top, cmap="viridis")
    panel.scatter(range(len(steps)), aucs.argmax(0), marker="*", s=110, color="white", edgecolor="black")
    panel.set_xticks(range(len(steps)), steps)
    layers = range(0, len(aucs), 1 + len(aucs) // 14)
    panel.set_yticks(layers, ["noisy", "predicted"] if name == "latent" else layers)
    title = f"{plain(run['checkpoint'][-28:])}: {STREAMS[name]}"
    panel.set(title=title, xlabel="step", ylabel="" if name == "latent" else "layer")
    panel.grid(False)
    panel.figure.colorbar(image, ax=panel, label="AUC")


def _by_step(panel: Any, run: Run) -> None:
    places = range(len(run["captured"]))
    for name, stream in run["streams"].items():
        draw(panel, places, list(stream["by_step"].values()), "auc_nested", label=STREAMS[name])
    for key, label, color in (("auc_combined", "combined", "black"), ("auc_confidence", "confidence alone", "orchid")):
        if steps := list(run.get("combined", {}).get("by_step", {}).values()):
            draw(panel, places, steps, key, marker="s", color=color, label=label)
    if entropy := run.get("controls", {}).get("entropy_regression"):
        panel.plot(places, list(entropy["by_step"].values()), ".-", color="black", label="entropy baseline")
    if run["auc_shuffled"] is not None:
        shuffled = [step["auc_shuffled"] for step in run["streams"]["tokens"]["by_step"].values()]
        panel.plot(places, shuffled, "--", color="grey", label="shuffled labels")
    panel.axhline(0.5, color="black", linestyle=":", linewidth=1)
    panel.set_xticks(places, run["captured"])
    panel.set(xlabel=f"step, of {run['sampler']['steps']}", ylabel="nested AUC, with its 95% interval", ylim=(None, 1))


def report(runs: list[Run], job: Job) -> None:
    tables = [table for run in runs for table in _tables(run)]
    probed, pictures = [run for run in runs if "streams" in run], []
    for table in tables:
        print_table(*table)
    if probed:
        columns = 1 + max(len(run["streams"]) for run in probed)
        top = max(0.65, *(np.max(stream["auc"]) for run in probed for stream in run["streams"].values()))
        figure, axes = panels(columns * len(probed), columns, (4.4, 3.6))
        for row, run in enumerate(probed):
            _by_step(axes[row * columns], run)
            for name, panel in zip_longest(run["streams"], axes[row * columns + 1 : (row + 1) * columns]):
                _heatmap(panel, run, name, top) if name else panel.set_visible(False)
        save(figure, path := job.new_file("probe.png"), shared_legend=False)
        pictures.append(path)
    write_page(job.new_file("report.html"), "Probing report", pictures, tables)
