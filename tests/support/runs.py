"""Running the commands: in this process, or as ranks that can be killed."""

import io
import itertools
import json
import multiprocessing
import os
import signal
import socket
import sys
import time
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from unittest import mock

import torch
import yaml

from ccdd import UserError
from ccdd.commands.main import main
from ccdd.common.options import flatten
from ccdd.data.loaders import training_batches

ROOT = Path(__file__).parents[2]
SMALL = [
    *("size.width=16", "size.depth=2", "size.heads=2", "size.cond_dim=8", "encoder.dim=4", "seq_len=16"),
    *("batch_size=6", "max_steps=6", "optimizer.lr=0.003", "optimizer.warmup_steps=0", "log_every=2"),
    *("validation.limit=7", "validation.samples=1", "sampler.steps=2"),
    *("trainer.accelerator=cpu", "trainer.precision=32-true", "trainer.peak_tflops=0.1"),
]
PAPER = ("layers=dit", "optimizer=adamw")  # untrained, it predicts uniform tokens
EXTENSIBLE = "optimizer.decay=constant"  # so that a shorter run is the beginning of a longer one
STORIES = ["data.train_size=20", "data.valid_size=10"]
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def train_arguments(folder, *options):
    options = [str(option) for option in options]
    parents = [Path(option.partition("=")[2]) for option in options if option.startswith("checkpoint=")]
    data = [] if any(option.startswith(("data=", "experiment=")) for option in options) else STORIES
    if data and parents and not any(option.startswith("reward=") for option in options):
        data = ["data=stories", *data]  # in place of the checkpoint's own text
    has_own_size = any((parent / "tokenizer_config.json").exists() for parent in parents)  # a transformers model
    small = [option for option in SMALL if not (has_own_size and option.startswith("size."))]
    return ["train", *small, *data, *options, f"output_dir={folder}"]


def _without_plot():
    """Drawing loss.png takes a third of the time of a test's training."""
    return mock.patch("ccdd.callbacks.progress.plot_losses")


def train(folder, *options, plot=False):
    with nullcontext() if plot else _without_plot():
        assert main(train_arguments(folder, *options)) == 0
    return folder


def options_of(command, *arguments):
    """What `--cfg` prints."""
    with redirect_stdout(io.StringIO()) as printed:
        assert main([command, "--cfg", *arguments]) == 0
    return yaml.safe_load(printed.getvalue())


def differing(first, second):
    """The dotted options that both have, with other values."""
    first, second = flatten(first), flatten(second)
    return {key for key in first.keys() & second.keys() if first[key] != second[key]}


def sample(checkpoint, folder, *options):
    assert main(["sample", f"checkpoint={checkpoint}", f"output_dir={folder}", *options]) == 0
    return [json.loads(line) for line in (folder / "samples.jsonl").read_text().splitlines()]


def evaluate(checkpoint, folder, *options, plot=False):
    """Rendering the figures takes half the time, so without `plot` they are built and their files stay empty."""
    drawing = nullcontext() if plot else mock.patch("matplotlib.figure.Figure.savefig", autospec=True)
    untimed = mock.patch("ccdd.evaluation.speed.matmul_rate", return_value=1e11)  # its products take seconds
    with drawing, untimed if "task=speed" in options else nullcontext():
        assert main(["evaluate", f"checkpoint={checkpoint}", f"output_dir={folder}", *options]) == 0
    return json.loads((folder / "results.json").read_text())


def refusal(capsys, arguments):
    """The message of a command that must fail, briefly."""
    capsys.readouterr()
    assert main([str(argument) for argument in arguments]) == 1
    message = capsys.readouterr().err.partition("Error: ")[2]
    assert 0 < len(message.splitlines()) <= 6
    return message


def stored(folder, name="last"):
    return torch.load(folder / "checkpoints" / f"{name}.ckpt", weights_only=True)


def assert_same_state(first, second, **tolerance):
    """Weights, their average and the optimizer's moments: bit for bit, unless a tolerance is given."""
    states = [(c["state_dict"], c["ema"], c["optimizer_states"][0]["state"]) for c in (stored(first), stored(second))]
    torch.testing.assert_close(*states, **(tolerance or {"rtol": 0, "atol": 0}))


def _sabotage(kind, step):
    from ccdd.methods.objective import Loss
    from ccdd.modules.base import DiffusionModule

    real_save, real_losses = torch.save, DiffusionModule.losses

    def save(contents, file):
        real_save(contents, file)
        if contents["global_step"] == step:
            file.truncate(file.tell() // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    def losses(self, batch):
        result = real_losses(self, batch)
        if batch.step == step and kind == "nan":
            infinite = Loss(result.terms["token_loss"].value + torch.inf)  # its gradient is still finite
            return result._replace(terms=result.terms | {"token_loss": infinite})
        if batch.step == step:
            os.kill(os.getpid(), getattr(signal, kind))
        return result

    def batches(*arguments, **options):
        yield from itertools.islice(training_batches(*arguments, **options), step)
        raise UserError("Line 13 is bad.")

    if kind == "save":
        torch.save = save
    elif kind == "data":
        sys.modules["ccdd.modules.data"].training_batches = batches
    else:
        DiffusionModule.losses = losses


def _rank(arguments, environment, sabotage):
    os.environ.update(environment)
    from lightning.pytorch.utilities import rank_zero_only

    rank_zero_only.rank = int(
        environment.get("RANK") or environment.get("SLURM_PROCID") or 0
    )  # normally read on import
    if sabotage:
        _sabotage(*sabotage)
    with _without_plot():
        sys.exit(main(arguments))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def launch(folder, *options, ranks=1, launcher="torchrun", sabotage=None, victim=0):
    """Train in fresh processes with a launcher's environment: one node under torchrun, a node a rank under SLURM.

    Returns their exit codes. Once one is killed, so are the others, as on a cluster.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.preload"])
    shared, processes = {**LOOPBACK, "MASTER_PORT": free_port(), "CCDD_CACHE": os.environ["CCDD_CACHE"]}, []
    layout = [f"trainer.devices={ranks}"] if launcher == "torchrun" else [f"trainer.num_nodes={ranks}"]
    for rank in range(ranks):
        torchrun = {"TORCHELASTIC_RUN_ID": "test", "RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0}
        slurm = {"SLURM_NTASKS": ranks, "SLURM_NTASKS_PER_NODE": 1, "SLURM_STEP_ID": 0, "SLURM_LOCALID": 0}
        own = {
            "torchrun": {**torchrun, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks} if ranks > 1 else {},
            "slurm": {**slurm, "SLURM_PROCID": rank, "SLURM_NODEID": rank},
        }[launcher]
        environment = {name: str(value) for name, value in (shared | own).items()}
        inputs = (train_arguments(folder, *layout, *options), environment, sabotage if rank == victim else None)
        processes.append(context.Process(target=_rank, args=inputs))
        processes[-1].start()
    deadline = time.monotonic() + 300
    while any(process.is_alive() for process in processes):
        if time.monotonic() > deadline or any(process.exitcode == -signal.SIGKILL for process in processes):
            for process in processes:
                process.kill()
        time.sleep(0.02)
    return [process.exitcode for process in processes]
