from types import SimpleNamespace
from unittest.mock import Mock

import pyarrow
import pytest
import torch
from pyarrow import parquet

from ccdd import TextDataModule
from ccdd.data.sources.build import make_source
from ccdd.data.tokenizers.tokenizer import fit_bpe


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def bytewise():
    """A token for each byte, so that counts can be worked out by hand."""
    return fit_bpe(["a"], 258)


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            parquet.write_table(pyarrow.table(content), path, row_group_size=7)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture
def read(cache):
    """The documents of a split, or its (prompt, response) pairs."""

    def read(split="valid", kind="text", **settings):
        records = make_source({"kind": kind, **settings}).corpus(split, 8, cache).records()
        return [record.text if record.prompt is None else (record.prompt, record.text) for record in records]

    return read


def module_at(step, source, tokenizer, cache, rank=0, world_size=1, batch_size=4):
    module = TextDataModule(source, tokenizer, 8, batch_size, 3, 0, cache)
    strategy = SimpleNamespace(root_device=torch.device("cpu"))
    module.trainer = Mock(global_rank=rank, world_size=world_size, strategy=strategy)
    module.trainer.configure_mock(overfit_batches=0, max_epochs=-1, check_val_every_n_epoch=None)
    module.trainer.fit_loop.epoch_loop.batch_progress.total.processed = step
    return module
