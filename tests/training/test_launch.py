"""Rank and launcher, from the environments that clusters give."""

import os

import pytest

from ccdd.training.launch import cluster_environment, is_first_rank
from tests.support.runs import refusal, train_arguments

ALLOCATION = "SLURM_JOB_ID=7 SLURM_NTASKS=2 SLURM_NTASKS_PER_NODE=2"
POD = "KUBERNETES_PORT=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=1"


def set_environment(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", {**os.environ, **dict(pair.split("=") for pair in variables.split())})


@pytest.mark.parametrize(
    ("variables", "launcher", "first"),
    [
        ("RANK=0", "Lightning", True),
        ("RANK=0 LOCAL_RANK=1 NODE_RANK=0", "Lightning", False),  # a child of the line above
        ("RANK=3", "Lightning", True),
        (f"{POD} RANK=0 WORLD_SIZE=1", "Lightning", True),
        (f"{POD} RANK=1 WORLD_SIZE=2", "Kubeflow", False),
        (f"{POD} RANK=1 WORLD_SIZE=2 NODE_RANK=1", "Lightning", False),
        (f"{ALLOCATION} SLURM_JOB_NAME=mine", "Lightning", True),  # salloc
        (f"{ALLOCATION} SLURM_STEP_ID=4294967290 SLURM_PROCID=0", "Lightning", True),  # salloc's interactive step
        (f"{ALLOCATION} SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_PTY_PORT=1", "Lightning", True),  # srun --pty bash
        (f"{ALLOCATION} SLURM_JOB_NAME=mine SLURM_PROCID=0", "Lightning", True),  # sbatch without srun
        (f"{ALLOCATION} SLURM_PROCID=0 LOCAL_RANK=1", "Lightning", False),
        (f"{ALLOCATION} SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=1", "Lightning", True),  # srun with one task
        (f"{ALLOCATION} SLURM_STEP_ID=0 SLURM_PROCID=1 RANK=0", "SLURM", False),
        (f"{ALLOCATION} SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_JOB_NAME=interactive", "SLURM", False),  # srun in salloc
        (f"{ALLOCATION} SLURM_STEP_ID=0 SLURM_PROCID=0 TORCHELASTIC_RUN_ID=a RANK=1", "TorchElastic", False),
    ],
)
def test_the_launcher_and_the_first_rank(monkeypatch, variables, launcher, first):
    set_environment(monkeypatch, variables)
    assert (type(cluster_environment()).__name__, is_first_rank()) == (f"{launcher}Environment", first)


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        (ALLOCATION, "Put srun or torchrun"),
        (f"{ALLOCATION} SLURM_STEP_ID=0 SLURM_PROCID=0", "one process for each device"),
        ("SLURM_JOB_ID=7 SLURM_NTASKS=2 SLURM_STEP_ID=0", "--ntasks-per-node"),
        ("MASTER_ADDR=127.0.0.1 NODE_RANK=2", "node number 2"),
        ("MASTER_ADDR=127.0.0.1 LOCAL_RANK=0 WORLD_SIZE=1", "unset LOCAL_RANK"),
        ("MASTER_ADDR=127.0.0.1 LOCAL_RANK=1 WORLD_SIZE=2", "unset LOCAL_RANK"),
    ],
)
def test_two_nodes_that_would_never_meet_are_refused(monkeypatch, tmp_path, capsys, variables, named):
    set_environment(monkeypatch, variables)
    assert named in refusal(capsys, train_arguments(tmp_path, "trainer.num_nodes=2"))
