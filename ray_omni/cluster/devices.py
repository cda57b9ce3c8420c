"""This machine's GPUs: how large they are, and the one that a replica is to use.

torch is imported late, so that a node whose GPUs exist in name only can say what it has at once.
"""

import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from filelock import FileLock, Timeout

from ray_omni.common.errors import ConfigError
from ray_omni.engines.footprint import GIB
from ray_omni.pipeline.settings import Pool

#: The GiB of each card of a node whose GPUs exist in name only, with commas between. Its stages run on the CPU.
PRETEND_VARIABLE = "RAY_OMNI_PRETEND_GPUS"
#: The cards that each replica of a pool is to take, by node, where a node's cards differ. Ray cannot tell them apart.
CARDS_VARIABLE = "RAY_OMNI_CARDS"
_GKE_LIBRARIES = "/usr/local/nvidia/lib64"
#: These locks are held for as long as the process lives.
_claims: list[FileLock] = []


def local_cards() -> dict[str, int]:
    """Each card's memory in bytes, by its id in CUDA_VISIBLE_DEVICES."""
    if pretended := os.environ.get(PRETEND_VARIABLE):
        return {str(n): int(float(size) * GIB) for n, size in enumerate(pretended.split(","))}
    import torch

    if gpu_fault():
        return {}
    numbers = range(torch.accelerator.device_count())
    if not torch.cuda.is_available():
        return {str(n): torch.accelerator.get_memory_info(n)[1] for n in numbers}
    ids = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, numbers))).split(",")
    return {ids[n].strip(): torch.cuda.get_device_properties(n).total_memory for n in numbers}


class CardReport(NamedTuple):
    #: See `local_cards`.
    cards: dict[str, int]
    #: If there is no card that torch can use, the likely reason.
    fault: str | None
    has_bfloat16: bool


def report_cards() -> CardReport:
    cards = local_cards()
    return CardReport(cards, None if cards else gpu_fault(), has_bfloat16())


def has_bfloat16() -> bool:
    """Whether all of this machine's cards compute in bfloat16. NVIDIA's do from sm80, so a T4 or a V100 does not."""
    if os.environ.get(PRETEND_VARIABLE):
        return True
    import torch

    if not torch.cuda.is_available() or torch.version.hip:
        return True
    return all(torch.cuda.get_device_capability(card) >= (8, 0) for card in range(torch.cuda.device_count()))


def claim_cards(node: str, deployment: str) -> None:
    """Swap the cards that Ray gave this replica for those of the plan. Call it before anything uses CUDA."""
    choices = json.loads(os.environ.get(CARDS_VARIABLE, "{}")).get(node)
    if not choices:
        return
    # Each choice has a lock file, so that two replicas on this node do not take the same cards.
    for number, cards in enumerate(choices):
        with suppress(Timeout):
            name = f"ray-omni-{node[:16]}-{quote(deployment, safe='')}-{number}"
            lock = FileLock(Path(tempfile.gettempdir(), name), blocking=False)
            lock.acquire()
            _claims.append(lock)
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(cards)
            return
    raise ConfigError("replicas: a node whose GPUs differ takes only the replicas that were planned at the start")


def choose_device(pool: Pool, key: str) -> str:
    """The type of device that a replica is to use. Ray shows a replica only its own, so it needs no index."""
    import torch

    if os.environ.get(PRETEND_VARIABLE) or not (pool.gpus or pool.resources):
        return "cpu"
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if pool.gpus and (fault := gpu_fault()):
        raise ConfigError(f"{key}.gpus: it was given a GPU and cannot use it. {fault}")
    return accelerator.type if accelerator else "cpu"


def gpu_fault() -> str | None:
    """The likely reason why torch cannot run on this machine's GPU."""
    import torch

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator and (accelerator.type != "cuda" or torch.version.hip):
        return None
    if accelerator:
        major, minor = torch.cuda.get_device_capability()
        oldest = min(int("".join(filter(str.isdigit, name))) for name in torch.cuda.get_arch_list())
        is_too_old = 10 * major + minor < oldest
        return f"The card is sm{major}{minor}, and this torch starts at sm{oldest}." if is_too_old else None
    if not (torch.version.cuda or torch.version.hip):
        return f"torch {torch.__version__} is built for CPUs alone. Install a build for this GPU."
    try:
        torch.cuda.init()
        said = ""
    except (RuntimeError, AssertionError) as error:
        said = str(error).splitlines()[0]
    if "too old" in said:
        return f"The driver is older than CUDA {torch.version.cuda}. Update it, or install a torch for an older CUDA."
    if Path(_GKE_LIBRARIES).is_dir() and _GKE_LIBRARIES not in os.environ.get("LD_LIBRARY_PATH", ""):
        return f"The driver's libraries are in {_GKE_LIBRARIES}, as on GKE. Add that to LD_LIBRARY_PATH."
    return f"The node has no driver, or its container was started without GPUs. torch says: {said}"
