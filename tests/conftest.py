import gc
import os
from pathlib import Path

import pytest
import torch

from tests.support import pretrained, runs, shortcuts  # noqa: F401

os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # `datasets` would report each local file that it reads
os.environ["OMP_NUM_THREADS"] = "1"  # test processes share the cores
torch.set_num_threads(1)
# So that `auto` is float32 on any CPU. Tests of bf16 ask for it, and torch emulates it where it must.
torch.cpu._is_avx512_bf16_supported = lambda: False


def pytest_collection_modifyitems(items):
    gc.freeze()
    if not torch.cuda.is_available():
        for item in items:
            if "gpu" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["CCDD_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def public_data():
    """Real corpora, which the repository does not ship."""
    folder = os.environ.get("CCDD_TEST_DATA")
    if not folder:
        pytest.skip("set CCDD_TEST_DATA to a folder of public corpora")
    return Path(folder)


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    return pretrained.save_qwen3(tmp_path_factory.mktemp("qwen3"))


@pytest.fixture(scope="session")
def roberta(tmp_path_factory):
    return pretrained.save_roberta(tmp_path_factory.mktemp("roberta"))


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return pretrained.save_gpt2(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return pretrained.save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def llada(tmp_path_factory):
    return pretrained.save_llada(tmp_path_factory.mktemp("llada"))


@pytest.fixture(scope="session")
def dream(tmp_path_factory):
    return pretrained.save_dream(tmp_path_factory.mktemp("dream"))


@pytest.fixture(scope="session")
def modernbert(tmp_path_factory):
    return pretrained.save_masked(tmp_path_factory.mktemp("modernbert"), "modernbert")


@pytest.fixture(scope="session")
def masked_roberta(tmp_path_factory):
    return pretrained.save_masked(tmp_path_factory.mktemp("masked_roberta"), "roberta")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """The options for a small text file."""
    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    path.write_text("\n".join(pretrained.TEXT), encoding="utf-8")
    return ["data=text", f"data.train={path}", "data.holdout=5"]


@pytest.fixture(scope="session")
def trained(tmp_path_factory, private_cache):
    """The folder of a briefly trained MDiT on stories. Tests must not change it."""
    return runs.train(tmp_path_factory.mktemp("trained"), "checkpoint_every=2")


@pytest.fixture(scope="session")
def hub_folder(tmp_path_factory):
    """A data set in the hub's parquet layout."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder = tmp_path_factory.mktemp("hub")
    (folder / "data").mkdir()
    for split in ("train", "validation"):
        pq.write_table(pa.table({"text": pretrained.TEXT}), folder / "data" / f"{split}-00000-of-00001.parquet")
    return folder
