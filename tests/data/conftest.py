import pyarrow
import pytest
from pyarrow import parquet

from ccdd.data.sources.build import make_source
from ccdd.data.tokenizers.fitting import fit_bpe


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
