"""Data errors, background writes, damaged bytes, and all interruptions together in a random order."""

import errno
import json
import os
import random
import re
import shutil
import threading

import pytest
import torch

from ccdd import DiffusionModule
from ccdd.commands.main import main
from ccdd.data.loaders import shuffled
from ccdd.formats.checkpoint import FORMAT, DamagedCheckpoint, read_checkpoint, write_checkpoint
from tests.support.pretrained import TEXT
from tests.support.runs import assert_same_state, launch, refusal, stored, train, train_arguments

BACKGROUND = "trainer.background_checkpoints=true"


def test_a_bad_line_in_a_stream_saves_the_run_which_can_then_skip_it(tmp_path, capsys, gpt2, monkeypatch):
    monkeypatch.setattr("ccdd.modules.data.TextDataModule.sample_tokens", lambda data, _: data.sample_batch(1))
    files = [tmp_path / f"{number}.jsonl" for number in range(4)]
    for number, file in enumerate(files):
        file.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXT[number : number + 3]))
    second = files[shuffled(1, 1, 4, 1)[0]]  # in the order of seed 1
    options = ("data=text", f"data.train={tmp_path}/?.jsonl", "data.streaming=true", "data.lanes=1", "batch_size=2")
    options += ("encoder=lookup",)  # any other reads the stream to fit itself, before a step
    options += (f"data.valid={shutil.copy(second, tmp_path / 'valid.jsonl')}", f"tokenizer.name={gpt2}", "max_steps=12")
    second.write_text(second.read_text() + '{"text": "cut off\n' + second.read_text())

    message = refusal(capsys, train_arguments(tmp_path / "run", *options))
    step = stored(tmp_path / "run")["global_step"]
    assert f"{second.name}, line 4" in message and f"Step {step} is saved" in message and 0 < step < 12
    assert_same_state(*(train(tmp_path / name, *options, "data.bad_records=skip") for name in ("run", "whole")))


def test_a_batch_that_one_rank_cannot_read_saves_the_step_before_it(tmp_path):
    assert launch(tmp_path, ranks=2, sabotage=("data", 3), victim=1) == [1, 0]
    assert stored(tmp_path)["global_step"] == 3


def test_training_goes_on_while_a_copy_of_its_state_is_written(trained, tmp_path, monkeypatch):
    real_save, real_losses, moved_on = torch.save, DiffusionModule.losses, threading.Event()

    def save(contents, file):
        assert moved_on.wait(60)
        real_save(contents, file)

    def losses(self, batch):
        if batch.step == 5:  # the weights, their average and the optimizer have all changed since the copy
            moved_on.set()
        return real_losses(self, batch)

    monkeypatch.setattr(torch, "save", save)
    monkeypatch.setattr(DiffusionModule, "losses", losses)
    train(tmp_path, "checkpoint_every=4", BACKGROUND)
    assert_same_state(tmp_path, trained)
    copied, direct = stored(tmp_path, "previous"), stored(trained, "previous")
    assert copied["global_step"] == direct["global_step"] == 4 and copied["loops"] == direct["loops"]
    for part in (lambda c: c["state_dict"], lambda c: c["ema"], lambda c: c["optimizer_states"][0]["state"]):
        torch.testing.assert_close(part(copied), part(direct), rtol=0, atol=0)


def test_a_write_that_fails_in_the_background_stops_the_run(trained, tmp_path, capsys, monkeypatch):
    def full(contents, file):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = shutil.copytree(trained, tmp_path / "run")
    monkeypatch.setattr(torch, "save", full)
    message = refusal(capsys, train_arguments(run, "max_steps=400", "checkpoint_every=7", BACKGROUND))
    assert "step 7 could not be written" in message and "step 6 is intact" in message
    assert_same_state(run, trained)


def test_no_changed_byte_of_a_checkpoint_gives_other_weights(tmp_path):
    path, weights = tmp_path / "last.ckpt", torch.arange(1.0, 9.0)
    write_checkpoint({"ccdd": {"format": FORMAT, "config": {}}, "weights": weights}, path)
    whole, noticed = path.read_bytes(), 0
    for position in range(whole.index(b"PK\x01\x02"), len(whole)):  # the archive's directory, which has no checksum
        path.unlink()
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 0x10]) + whole[position + 1 :])
        try:
            mapped = read_checkpoint(path)["weights"]
        except DamagedCheckpoint:
            noticed += 1
        else:
            assert torch.equal(mapped, weights) and torch.equal(torch.load(path)["weights"], weights)
    assert noticed > 100


# Without dropout, and with an eps that keeps rounding errors small, the device count changes no weight.
RECIPE = ("model.dropout=0", "optimizer.eps=1e-5", "max_steps=12", "checkpoint_every=2", "validation.samples=0")


def damage(file, chance):
    content = bytearray(file.read_bytes() or b"\0")
    at, kind = chance.randrange(len(content)), chance.choice(["flip", "zero", "cut", "delete"])
    if kind == "flip":
        content[at] ^= 1 << chance.randrange(8)
    else:
        content[at:] = b"" if kind == "cut" else (bytes(512) + content[at + 512 :])[: len(content) - at]
    file.unlink()  # a hard link to it stays whole
    if kind != "delete":
        file.write_bytes(content)
    return f"{kind} at {at} of {file}"


# CCDD_TEST_SEEDS=50 tries more orders.
@pytest.mark.parametrize("seed", range(int(os.environ.get("CCDD_TEST_SEEDS", 1))))
def test_random_interruptions_end_in_the_same_weights_or_a_refusal(tmp_path, capsys, seed):
    chance, run, cache = random.Random(seed), tmp_path / "run", tmp_path / "cache"
    options, events = (*RECIPE, "validate_every=5", f"cache_dir={cache}"), []
    for step in sorted(chance.sample(range(2, 11), 3)):
        kind, ranks = chance.choice(["SIGKILL", "SIGTERM", "save"]), chance.choice([1, 2])
        background = f"trainer.background_checkpoints={chance.random() < 0.5}"
        sabotage, victim = (kind, step + step % 2 if kind == "save" else step), 0 if kind == "save" else ranks - 1
        statuses = launch(run, *options, background, ranks=ranks, sabotage=sabotage, victim=victim)
        events.append(f"{sabotage} on {ranks} ranks, {background}: {statuses}")
        assert statuses[0] != 0, events
        place = chance.choice([run / "checkpoints", run, cache])
        if files := sorted(file for file in place.rglob("*") if file.is_file()):
            events.append(damage(chance.choice(files), chance))

    status = main(train_arguments(run, *options))  # an error without a message would be raised here
    message = capsys.readouterr().err
    print(*events, message, sep="\n")
    if status == 0:
        assert_same_state(run, train(tmp_path / "whole", *RECIPE), rtol=1e-3, atol=2e-5)
    else:
        assert re.search("Every checkpoint of this run is cut off or damaged|holds a run with other settings", message)
