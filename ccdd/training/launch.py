"""Who starts the ranks, which of them this process is, and whether the settings agree with that."""

import os
import socket

import torch
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    KubeflowEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from ccdd.common.devices import pick_device
from ccdd.common.errors import require
from ccdd.training.settings import TrainerSettings, TrainSettings


def _started_by_srun() -> bool:
    """Whether this is one of several tasks. A shell or script in an allocation sees SLURM_NTASKS too, but is alone."""
    step = os.environ.get("SLURM_STEP_ID", "")  # the step of salloc's shell is negative, or just under 2**32
    is_task = step.isdigit() and int(step) < 2**31 and "SLURM_PTY_PORT" not in os.environ
    return is_task and int(os.environ.get("SLURM_NTASKS", 1)) > 1


def _started_as_pods() -> bool:
    """Whether a Kubernetes operator has started one rank in each of several pods."""
    in_pod = {"KUBERNETES_PORT", "RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    as_node = {"NODE_RANK", "LOCAL_RANK"} & os.environ.keys()
    return in_pod and not as_node and int(os.environ.get("WORLD_SIZE", 1)) > 1


def cluster_environment() -> ClusterEnvironment:
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    if _started_by_srun():
        require(
            "SLURM_NTASKS_PER_NODE" in os.environ,
            f"The launcher started {os.environ['SLURM_NTASKS']} processes without saying how many are on each node. "
            "Give srun or sbatch --ntasks-per-node, equal to trainer.devices, in place of --ntasks.",
        )
        return SLURMEnvironment(auto_requeue=False)  # it would write and prefer a checkpoint of its own
    return KubeflowEnvironment() if _started_as_pods() else LightningEnvironment()


def is_first_rank() -> bool:
    """Known before any process group exists."""
    cluster = cluster_environment()
    if isinstance(cluster, LightningEnvironment):  # which learns its global rank only from a Trainer
        return cluster.node_rank() == cluster.local_rank() == 0
    return cluster.global_rank() == 0


def local_devices(settings: TrainerSettings, device: torch.device) -> int:
    """Processes on each node."""
    if isinstance(settings.devices, list):
        require(device.type == "cuda", "A list for trainer.devices picks GPUs. On the CPU, give a number.")
        return len(settings.devices)
    if settings.devices in ("auto", -1):
        return torch.cuda.device_count() if device.type == "cuda" else 1
    return int(settings.devices)


def ranks_to_start(settings: TrainerSettings) -> int:
    """How many processes this one starts beside itself. Under a launcher, each device has its own already."""
    others = local_devices(settings, pick_device(settings.accelerator)) - 1
    return 0 if cluster_environment().creates_processes_externally else others


def gloo_interface() -> str:
    """Where other nodes reach this one, to agree on stopping and saving. Gloo goes by the host's name unless told."""
    if named := os.environ.get("GLOO_SOCKET_IFNAME"):
        present = [name for _, name in socket.if_nameindex()]
        require(
            set(named.split(",")) <= set(present),
            f"GLOO_SOCKET_IFNAME is {named}, but this node's interfaces are {', '.join(present)}. Name one of those.",
        )
        return named
    try:
        address = socket.getaddrinfo(socket.gethostname(), None)[0][4][0]
    except OSError:
        address = "::1"  # as gloo then does
    require(
        not str(address).startswith(("127.", "::1")) or os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost"),
        "This node's name gives no address that other nodes can reach. Set GLOO_SOCKET_IFNAME to the interface that "
        f"joins them, one of {', '.join(name for _, name in socket.if_nameindex())}.",
    )
    return str(address)


def check_launcher(kind: str, local: int, nodes: int, section: str = "") -> None:
    """Without this, each process could train alone into the same folder, or wait for ranks that never start.

    `local` and `nodes` are the options `devices` and `num_nodes`, whose names begin with `section`.
    """
    cluster, found = cluster_environment(), torch.cuda.device_count()
    require(kind == "cpu" or local <= found, f"{section}devices is {local}, but {found} GPUs are visible.")
    wanted = f"{section}devices × {section}num_nodes is {local} × {nodes}. Start one process for each device"
    if isinstance(cluster, LightningEnvironment):
        require(
            nodes == 1 or "MASTER_ADDR" in os.environ,
            f"{section}num_nodes is {nodes}, but nothing has started the other nodes. Put srun or torchrun before the "
            "command, or set MASTER_ADDR, MASTER_PORT and NODE_RANK on each node.",
        )
        require(
            cluster.node_rank() < nodes,
            f"The environment makes this node number {cluster.node_rank()}, but {section}num_nodes is {nodes}. "
            "Raise it, or unset NODE_RANK and GROUP_RANK.",
        )
        started = int(os.environ.get("WORLD_SIZE", local * nodes))
        require(  # under LOCAL_RANK, Lightning will start no other rank
            not cluster.creates_processes_externally or (started == local * nodes and cluster.local_rank() < local),
            f"LOCAL_RANK={cluster.local_rank()} says that a launcher has started {started} processes, but {wanted}, "
            "or unset LOCAL_RANK.",
        )
    else:
        on_each_node = {SLURMEnvironment: os.environ.get("SLURM_NTASKS_PER_NODE"), KubeflowEnvironment: "1"}
        require(
            cluster.world_size() == local * nodes and on_each_node.get(type(cluster)) in (None, str(local)),
            f"The launcher started {cluster.world_size()} processes, but {wanted}, which sees all its node's GPUs.",
        )
    if nodes > 1:
        gloo_interface()


def check_ranks(settings: TrainSettings, device: torch.device) -> None:
    """Their number must agree with the launcher, the devices and the batch."""
    local, nodes = local_devices(settings.trainer, device), settings.trainer.num_nodes
    check_launcher(device.type, local, nodes, "trainer.")
    count, chosen, found = local * nodes, settings.trainer.devices, torch.cuda.device_count()
    if isinstance(chosen, list):
        require(max(chosen) < found, f"trainer.devices is {chosen}, but {found} GPUs are visible.")
    require(
        settings.batch_size >= count,
        f"batch_size={settings.batch_size} counts all devices, and there are {count}. Raise it to at least that.",
    )
    require(
        settings.trainer.strategy != "fsdp" or settings.batch_size % count == 0,
        f"Sharded devices must take the same passes. Make batch_size={settings.batch_size} a multiple of {count}.",
    )
