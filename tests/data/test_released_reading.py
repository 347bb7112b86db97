"""Files that the first release read otherwise: its caches are not reused, and its runs still resume."""

import pytest
import torch

from ccdd.common.errors import UserError
from ccdd.data.prepare import prepare
from ccdd.data.sources.build import as_stored, make_source
from tests.support import runs

# A file, its options, and its identity as the first release computed it, on which that release's streams resume.
CHANGED = {
    "a.txt": ("模式\n".encode("gbk"), {"encoding": "gbk"}, "18f3f05a0100edfb"),
    "a.csv": ("good film;1\nbad film;0\n", {"header": False, "column": "1"}, "ebea58373b23ce29"),
    "a.tsv": ('text\n"line one\nline two"\nplain\n', {}, "9ba799ddf3cd6f83"),
}


@pytest.mark.parametrize("name", CHANGED)
def test_a_changed_reading_has_a_new_identity_and_the_old_one_stays(name, write, bytewise, cache):
    content, options, identity = CHANGED[name]
    settings = {"kind": "text", "valid": write(name, content), **options}
    released = make_source(as_stored(settings))
    assert released.corpus("valid", 8, cache).identity == [identity, None]
    cached = prepare(released, "valid", bytewise, 8, cache)
    if name == "a.txt":
        assert prepare(make_source(settings), "valid", bytewise, 8, cache).key != cached.key
    else:
        with pytest.raises(UserError, match="Or set"):
            prepare(make_source(settings), "valid", bytewise, 8, cache)


def test_other_files_keep_their_identity(write, cache):
    source = make_source({"kind": "text", "valid": write("a.jsonl", '{"text": "a"}\n')})
    assert source.corpus("valid", 8, cache).identity == ["562208536a768a74", None]


def test_a_released_run_resumes_and_is_scored_on_the_text_that_it_began_with(tmp_path, write, capsys):
    write("d/a.txt", "the text itself\n" * 20)
    write("d/a.txt.bak", "an older draft\n" * 20)
    options = ["model=mdlm", "data=text", f"data.train={tmp_path / 'd'}", "data.holdout=5", "data.streaming=true"]
    run = runs.train(tmp_path / "run", *options, "data.reading=1", "max_steps=1")
    began = runs.stored(run)
    for key in ("reading", "bad_records", "max_bad_records"):
        del began["ccdd"]["config"]["data"][key]
    torch.save(began, run / "checkpoints" / "last.ckpt")
    runs.evaluate(run / "checkpoints" / "last.ckpt", tmp_path / "scores", "task=perplexity")
    assert "has changed since training" not in capsys.readouterr().err

    resumed = runs.stored(runs.train(run, *options, "max_steps=2", "data.bad_records=skip"))
    assert (resumed["global_step"], resumed["ccdd"]["data_key"]) == (2, began["ccdd"]["data_key"])
    assert resumed["ccdd"]["config"]["data"]["reading"] == 1
    assert "the training text, or its tokens, are not the same" in runs.refusal(
        capsys, runs.train_arguments(run, *options, "data.reading=2")
    )
