"""Interrupted equals uninterrupted, and a failure never costs the checkpoint before it."""

import errno
import shutil
import signal

import pytest
import torch
from filelock import FileLock

from ccdd import DiffusionModule, Loss
from ccdd.commands.main import main
from ccdd.common.history import read_history
from tests.support.runs import (
    EXTENSIBLE,
    assert_same_state,
    differing,
    launch,
    refusal,
    stored,
    train,
    train_arguments,
)

# 20 stories in batches of 6: step 4 crosses into the second epoch.
RECIPE = ("max_steps=10", "checkpoint_every=3", "validate_every=4", "log_every=1", "optimizer.decay=cosine")


def figures(folder):
    timed = ("train/tokens_per_s", "train/mfu")
    return {step: {k: v for k, v in row.items() if k not in timed} for step, row in read_history(folder).items()}


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folders = {ranks: tmp_path_factory.mktemp("whole") for ranks in (1, 2)}
    for ranks, folder in folders.items():
        assert launch(folder, *RECIPE, ranks=ranks) == [0] * ranks
    return folders


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_run_ends_with_the_same_bits(uninterrupted, tmp_path, ranks):
    # Before any checkpoint; while writing one; and just after one that coincides with a validation.
    for sabotage, survivor in ((("SIGKILL", 2), None), (("save", 4), 3), (("SIGKILL", 5), 4), (("save", 9), 8)):
        assert launch(tmp_path, *RECIPE, ranks=ranks, sabotage=sabotage)[0] == -signal.SIGKILL
        assert survivor is None or stored(tmp_path)["global_step"] == survivor
    assert launch(tmp_path, *RECIPE, ranks=ranks) == [0] * ranks
    assert_same_state(tmp_path, uninterrupted[ranks])
    assert figures(tmp_path) == figures(uninterrupted[ranks])
    assert len((tmp_path / "metrics.csv").read_text().splitlines()) == 11


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_to_any_rank_saves_and_exits(uninterrupted, tmp_path, ranks):
    assert launch(tmp_path, *RECIPE, ranks=ranks, sabotage=("SIGTERM", 4), victim=ranks - 1)[0] == 143
    assert stored(tmp_path)["global_step"] == 5
    assert launch(tmp_path, *RECIPE, ranks=ranks) == [0] * ranks
    assert_same_state(tmp_path, uninterrupted[ranks])


def test_a_finished_run_is_left_alone_and_can_be_extended(tmp_path, capsys):
    longer = train(tmp_path / "longer", EXTENSIBLE, "checkpoint_every=2")
    settings = (longer / "config.yaml").read_text()
    before = (longer / "checkpoints/last.ckpt").read_bytes()
    train(longer, "checkpoint_every=2")
    assert (longer / "checkpoints/last.ckpt").read_bytes() == before
    train(longer, "checkpoint_every=2", "max_steps=9")
    assert "max_steps: 6 → 9" in capsys.readouterr().err
    assert_same_state(longer, train(tmp_path / "direct", EXTENSIBLE, "max_steps=9"))
    assert (longer / "config.1.yaml").read_text() == settings


def test_changed_settings_are_named_and_nothing_is_overwritten(trained, tmp_path, capsys):
    folder = shutil.copytree(trained, tmp_path / "run")
    for option, named in (
        ("optimizer.lr=0.5", "optimizer.lr: 0.003 → 0.5"),
        ("model=mdlm", "model.name: mdit → mdlm"),
        ("data.seed=5", "data.seed: 0 → 5"),
        ("seed=2", "seed: 1 → 2"),
    ):
        capsys.readouterr()
        with pytest.raises(AssertionError):
            train(folder, "checkpoint_every=2", "max_steps=8", option)
        assert named in capsys.readouterr().err
    assert "batch_size" in refusal(capsys, train_arguments(folder, "batch_size=4", "allow_changes=true"))
    assert_same_state(folder, trained)
    assert (folder / "config.yaml").read_text() == (trained / "config.yaml").read_text()
    train(folder, "max_steps=8", "optimizer.lr=0.01", "optimizer.decay=constant", "allow_changes=true")
    assert read_history(folder)[8]["train/lr"] == 0.01


def test_a_folder_in_use_or_someone_elses_is_refused(tmp_path, capsys):
    with FileLock(tmp_path / ".lock"):
        assert "Another process" in refusal(capsys, train_arguments(tmp_path))
    (tmp_path / "config.yaml").write_text("mine: true\n")
    assert "not from a CCDD run" in refusal(capsys, train_arguments(tmp_path))


@pytest.mark.parametrize("damage", ["cut", "flip", "delete"])
def test_a_damaged_last_checkpoint_falls_back_to_the_previous(trained, tmp_path, capsys, damage):
    folder = shutil.copytree(trained, tmp_path / "run")
    last = folder / "checkpoints/last.ckpt"
    content = bytearray(last.read_bytes())
    content[content.index(stored(folder)["state_dict"]["denoiser.embedding.weight"].numpy().tobytes())] ^= 1
    last.write_bytes(content if damage == "flip" else content[:9000])
    if damage == "delete":
        last.unlink()
    assert "previous.ckpt" in refusal(capsys, ["sample", f"checkpoint={folder}"])
    train(folder, "checkpoint_every=2")
    assert ("Cut off or damaged" in capsys.readouterr().err) == (damage != "delete")
    assert_same_state(folder, trained)
    assert stored(folder, "previous")["global_step"] == 4


def test_a_full_disk_keeps_the_checkpoint_and_says_so(trained, tmp_path, capsys, monkeypatch):
    class Filling:
        def __init__(self, file):
            self.file = file

        def write(self, data):
            if self.file.tell() > 20_000:
                raise OSError(errno.ENOSPC, "No space left on device")
            return self.file.write(data)

        def flush(self):
            self.file.flush()

    folder, save = shutil.copytree(trained, tmp_path / "run"), torch.save
    monkeypatch.setattr(torch, "save", lambda contents, file: save(contents, Filling(file)))
    message = refusal(capsys, train_arguments(folder, "max_steps=8"))
    assert "No space left on device" in message and "step 6 is intact" in message
    assert_same_state(folder, trained)
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == [
        "best.ckpt",
        "last.ckpt",
        "previous.ckpt",
    ]


def test_the_best_and_the_milestones_are_kept(tmp_path):
    train(
        tmp_path,
        "max_steps=12",
        "validate_every=2",
        "milestone_every=5",
        "optimizer.lr=0.1",
        "optimizer.decay=constant",
        "ema=null",
    )
    scores = {step: row["val/ppl_bound"] for step, row in read_history(tmp_path).items()}
    assert stored(tmp_path, "best")["global_step"] == min(scores, key=scores.get) != 12
    assert [stored(tmp_path, name)["global_step"] for name in ("step-0000005", "step-0000010", "last")] == [5, 10, 12]
    train(tmp_path, "max_steps=13", "validation.limit=3", "optimizer.lr=0.1", "optimizer.decay=constant", "ema=null")
    assert stored(tmp_path, "best.1")["global_step"] == min(scores, key=scores.get)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_one_ranks_non_finite_loss_skips_the_step_on_all(tmp_path, strategy):
    options = ("max_steps=4", "milestone_every=1", f"trainer.strategy={strategy}")
    assert launch(tmp_path, *options, ranks=2, sabotage=("nan", 2), victim=1) == [0, 0]
    second, third, fourth = (stored(tmp_path, f"step-000000{step}") for step in (2, 3, 4))
    torch.testing.assert_close(second["state_dict"], third["state_dict"], rtol=0, atol=0)
    assert all(weight.isfinite().all() for weight in fourth["state_dict"].values())
    assert fourth["optimizer_states"][0]["state"][0]["step"] == 3
    assert read_history(tmp_path)[4]["train/skipped_steps"] == 1


def test_a_run_of_non_finite_losses_stops_with_a_message(tmp_path, capsys, monkeypatch):
    real = DiffusionModule.losses

    def diverging(self, batch):
        losses = real(self, batch)
        return (
            losses._replace(terms={"token_loss": Loss(losses.total(1, 1) * torch.nan)}) if batch.step >= 2 else losses
        )

    monkeypatch.setattr(DiffusionModule, "losses", diverging)
    assert "3 steps in a row, by step 5" in refusal(
        capsys, train_arguments(tmp_path, "optimizer.max_skips=3", "checkpoint_every=2")
    )
    assert all(weight.isfinite().all() for weight in stored(tmp_path)["state_dict"].values())


def test_a_run_resumes_with_every_stored_option_that_its_command_does_not_name(tmp_path, corpus):
    own = ("model=mdlm", "layers=dit", "optimizer=adamw", "p_prompt=0.3", "loss.name=rollout", "+loss.options.passes=2")
    before = stored(train(tmp_path, *corpus, *own, "max_steps=1"))["ccdd"]["config"]
    assert main(["train", f"output_dir={tmp_path}", "max_steps=2", "trainer.accelerator=cpu"]) == 0
    assert stored(tmp_path)["global_step"] == 2
    assert {key.split(".")[0] for key in differing(before, stored(tmp_path)["ccdd"]["config"])} == {
        "max_steps",
        "trainer",
    }


def test_changed_held_out_text_is_refused_until_it_is_allowed(tmp_path, corpus, capsys):
    (valid := tmp_path / "valid.txt").write_text("the cat sat on the mat\n" * 9)
    run = train(tmp_path / "run", *corpus, f"data.valid={valid}", "max_steps=1")
    valid.write_text("the dog sat on the mat\n" * 9)
    assert "held-out text" in refusal(capsys, ["evaluate", f"checkpoint={run}", f"output_dir={tmp_path}"])
    arguments = train_arguments(run, *corpus, f"data.valid={valid}", "max_steps=2")
    assert "held-out text" in refusal(capsys, arguments) and main([*arguments, "allow_changes=true"]) == 0


def test_weights_that_score_nan_never_replace_a_checkpoint(tmp_path, capsys):
    train(tmp_path, "max_steps=2", "checkpoint_every=1")
    diverging = ("optimizer.lr=1e30", "allow_changes=true", "checkpoint_every=1")
    assert "diverged" in refusal(capsys, train_arguments(tmp_path, *diverging))
    assert [stored(tmp_path, name)["global_step"] for name in ("previous", "last")] == [1, 2]
