"""What a rank settles about its own machine before it meets the others."""

import os
import re
import socket
import subprocess
import warnings
from datetime import timedelta
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist

from hla_vit import addresses
from hla_vit.errors import UnusableGpu, UserError, first_line

_WHEELS = "https://download.pytorch.org/whl"
_NO_DEVICES = ("", "-1", "NoDevFiles")
_DEVICE_FILES = Path("/dev")  # They show a GPU even if nvidia-smi is too old or broken.
_CUDA_13_DRIVER = 580
_CUDA_13_CAPABILITY = 7.5


def prepare(timeout_s: float = 600) -> str:
    """Returns the type of device to train on: cuda or cpu."""
    gpus, local_ranks = usable_gpus(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if gpus and local_ranks > gpus:
        raise UserError(f"{local_ranks} ranks share {gpus} GPUs here. Start one per GPU.")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        _choose_interface(timeout_s)
    return "cuda" if gpus else "cpu"


def wants_cpu() -> bool:
    return (
        os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("true", "1", "yes")
        or os.environ.get("CUDA_VISIBLE_DEVICES") in _NO_DEVICES
    )


def usable_gpus() -> int:
    """Refuses GPUs that torch cannot use, since it would fall back to the CPU for days."""
    if wants_cpu():
        return 0
    with warnings.catch_warnings(record=True, action="always") as caught:  # torch gives its reason only so.
        if torch.cuda.is_available():
            problem = _missing_kernels()
            if not problem:
                return torch.cuda.device_count()
        else:
            problem = str(caught[0].message).splitlines()[0] if caught else "it finds no CUDA device"
    gpus = _gpus_of_driver()
    if gpus:
        evidence = f"has a GPU ({gpus[0][0]}, driver {gpus[0][1]})"
    elif os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0":
        evidence = f"was granted GPUs (SLURM_GPUS_ON_NODE={os.environ['SLURM_GPUS_ON_NODE']})"
    elif "CUDA_VISIBLE_DEVICES" in os.environ:
        evidence = f"was granted GPUs (CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']})"
    elif torch.cuda.is_available() or any(
        os.access(file, os.R_OK) for file in _DEVICE_FILES.glob("nvidia[0-9]*")
    ):
        evidence = "has a GPU"
    else:
        return 0
    # SLURM sets CUDA_VISIBLE_DEVICES anew in a job, and `accelerate launch` sets ACCELERATE_USE_CPU.
    for_cpu = "ACCELERATE_USE_CPU=true" if "SLURM_JOB_ID" in os.environ else 'CUDA_VISIBLE_DEVICES=""'
    raise UnusableGpu(
        f"{socket.gethostname()} {evidence}, but torch {torch.__version__} cannot use it: "
        f"{problem.rstrip('.')}. {_torch_to_install(gpus)} To train on the CPU instead, set {for_cpu}."
    )


def _missing_kernels() -> str | None:
    """torch calls a GPU available even if it was built without code for it."""
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for device in range(torch.cuda.device_count() if builds else 0):  # ROCm names its builds otherwise.
        try:
            capability = torch.cuda.get_device_capability(device)
        except RuntimeError as error:
            return first_line(error)
        # Machine code runs on later GPUs of its own generation, and PTX (compute) on any later GPU.
        if not any(
            (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
            for kind, major, minor in builds
        ):
            return f"it has no kernels for compute capability {capability[0]}.{capability[1]}"
    return None


def _gpus_of_driver() -> list[tuple[str, str, str]]:
    """The name, driver version and compute capability of each GPU."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return re.findall(r"^(.+), (\d[\d.]+), (\d+\.\d+)$", answer, re.MULTILINE)


def _torch_to_install(gpus: list[tuple[str, str, str]]) -> str:
    suits_cuda_13 = bool(gpus) and all(
        int(driver.partition(".")[0]) >= _CUDA_13_DRIVER and float(capability) >= _CUDA_13_CAPABILITY
        for _, driver, capability in gpus
    )
    if suits_cuda_13 and (torch.version.cuda or "").startswith("13."):
        return "This torch suits that driver, so check CUDA_VISIBLE_DEVICES and the node itself."
    release = torch.__version__.partition("+")[0]
    command = f"pip install --force-reinstall torch=={release} torchvision --index-url {_WHEELS}"
    if suits_cuda_13:
        return f"Run `{command}/cu130`."
    return (
        f"Builds for CUDA 13 need driver {_CUDA_13_DRIVER} and a GPU newer than Volta. If `nvidia-smi` shows "
        f"an older one, run `{command}/cu126`."
    )


def _choose_interface(timeout_s: float) -> None:
    """Left alone, Gloo advertises the address of the host's name, and NCCL the first network it finds."""
    if os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]:
        address = "127.0.0.1"
    elif "MASTER_ADDR" in os.environ:
        address = _address_among_ranks(timeout_s)
    else:
        return  # torch names the variable that is missing.
    if interface := addresses.interface_of(address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if not addresses.is_loopback(address) and not _site_chose_for_nccl():
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # Without `=` it is a prefix.


def _address_among_ranks(timeout_s: float) -> str:
    first_node = addresses.resolve(os.environ["MASTER_ADDR"])
    own = addresses.address_towards(first_node)
    store, rank, world_size = _store(timeout_s)
    store.set(f"hla-vit/first-node/{rank}", first_node)
    if not addresses.is_loopback(own):
        return own
    # This is the first node, and its name means loopback here. The others know its real address.
    seen = (store.get(f"hla-vit/first-node/{other}").decode() for other in range(world_size))
    return next((addresses.address_towards(each) for each in seen if not addresses.is_loopback(each)), own)


@cache  # The first rank may be its server, which has to last until the process group shares it.
def _store(timeout_s: float) -> tuple[dist.Store, int, int]:
    return next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout_s)))


def _site_chose_for_nccl() -> bool:
    """The environment would override NCCL's own config files."""
    files = (os.environ.get("NCCL_CONF_FILE", "~/.nccl.conf"), "/etc/nccl.conf")
    return any(
        os.access(path, os.R_OK) and re.search(rb"^NCCL_SOCKET_IFNAME", path.read_bytes(), re.MULTILINE)
        for path in (Path(os.path.expanduser(file)) for file in files)
    )
