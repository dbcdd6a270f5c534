"""Checks the machine that it runs on. Each check imports what it needs, since the import may be what fails."""

import ctypes
import os
import re
import shutil
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from orchestrator_workers import releases

from .check import OK, PROBLEM, SKIPPED, WARNING, Check, attempt

OLDEST_TRANSFORMERS = "5.17"
_NCCL_SHARED_BYTES = 1 << 30
_REINSTALL = f"Install torch again: pip install --force-reinstall 'torch>={releases.OLDEST_TORCH}'"


def checks() -> Iterator[Check]:
    yield Check("orchestrator", OK, releases.product())
    yield (library := attempt("torch", _REINSTALL, _torch))
    yield attempt("transformers", "Install it again: pip install --force-reinstall transformers", _transformers)
    if library.state != OK:
        return
    import torch

    driver = _driver_version()
    yield (cuda := attempt("CUDA", "Run nvidia-smi to see whether the GPU works and has free memory.", _cuda))
    yield judge_driver(driver, torch.version.cuda)
    on_gpu = cuda.state == OK
    for name, advice, check in (("NCCL", _REINSTALL, _nccl), ("Triton", _REINSTALL, _triton)):
        yield attempt(name, advice, check) if on_gpu else Check(name, SKIPPED, "it is needed on GPUs only")
    if not on_gpu:
        yield attempt("Numba", "Install it again: pip install --force-reinstall numba", _numba)
    advice = "Ranks need memfd_create and /proc. Allow them in the container's or the sandbox's settings."
    yield attempt("shared memory", advice, _shared_memory)
    yield _compiler()


def _torch() -> Check | str:
    import torch

    if releases.release(torch.__version__) < releases.release(releases.OLDEST_TORCH):
        return _too_old("torch", torch.__version__, releases.OLDEST_TORCH)
    return str(torch.__version__)


def _transformers() -> Check | str:
    import transformers

    if releases.release(transformers.__version__) < releases.release(OLDEST_TRANSFORMERS):
        return _too_old("transformers", transformers.__version__, OLDEST_TRANSFORMERS)
    return transformers.__version__


def _too_old(name: str, version: str, oldest: str) -> Check:
    return Check(name, PROBLEM, f"{name} {version} is older than {oldest}", f"Run: pip install '{name}>={oldest}'")


def _driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports."""
    try:
        driver, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return None
    failed = driver.cuDriverGetVersion(ctypes.byref(version))
    return None if failed or not version.value else (version.value // 1000, version.value % 1000 // 10)


def judge_driver(driver: tuple[int, int] | None, built_for: str | None) -> Check:
    """Within one major version of CUDA, an older driver will do."""
    if driver is None:
        return Check("driver", SKIPPED, "no NVIDIA driver is installed")
    supports = f"it supports CUDA {driver[0]}.{driver[1]}"
    if built_for and driver[0] < releases.release(built_for)[0]:
        advice = f"Update the NVIDIA driver, or install a build of torch for CUDA {driver[0]}."
        return Check("driver", PROBLEM, f"{supports}, and torch was built for CUDA {built_for}", advice)
    return Check("driver", OK, supports)


def _cuda() -> Check | str:
    import torch

    if not torch.cuda.is_available():
        if not any(Path("/dev").glob("nvidia[0-9]*")):
            return Check("CUDA", SKIPPED, "there is no GPU, so ranks run on the CPU")
        if torch.version.cuda is None:
            advice = "Install a CUDA build of torch, or ranks run on the CPU."
            return Check("CUDA", WARNING, "there is a GPU, but this torch was built without CUDA", advice)
        advice = "Check CUDA_VISIBLE_DEVICES and the driver, or ranks run on the CPU."
        return Check("CUDA", WARNING, "there is a GPU, but torch cannot use it", advice)
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    oldest_kernels = min((int(re.sub(r"\D", "", arch)) for arch in torch.cuda.get_arch_list()), default=0)
    for card in (card for card in cards if card.major * 10 + card.minor < oldest_kernels):
        found = f"this torch has no kernels for the {card.name} (capability {card.major}.{card.minor})"
        return Check("CUDA", PROBLEM, found, "Install a build of torch for an older CUDA, or hide that GPU.")
    names = [f"{card.name} ({card.total_memory / 2**30:.0f} GiB)" for card in cards]
    return f"{torch.version.cuda}, " + ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))


def _nccl() -> Check | str:
    import torch
    import torch.distributed as dist

    if not dist.is_available() or not dist.is_nccl_available():
        return Check("NCCL", PROBLEM, "this torch was built without it, so tp must be 1", _REINSTALL)
    return ".".join(map(str, torch.cuda.nccl.version()))


def _triton() -> Check | str:
    import triton

    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return Check("Triton", PROBLEM, "it needs a C compiler", "Install gcc, or name a compiler in CC.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return Check("Triton", PROBLEM, "it needs Python's headers", "Install them; Debian's package is python3-dev.")
    from .triton_probe import doubles

    return triton.__version__ if doubles() else Check("Triton", PROBLEM, "a kernel gave a wrong result", _REINSTALL)


def _numba() -> str:
    import numba

    return numba.__version__


def _shared_memory() -> Check | str:
    import torch

    from orchestrator_workers.parallel import shared_memory

    with open(shared_memory.create(2), "rb") as own, open(f"/proc/{os.getpid()}/fd/{own.fileno()}", "r+b"):
        pass
    free = shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else 0
    found = f"anonymous memory works; /dev/shm has {free / 2**20:,.0f} MiB free"
    if free < _NCCL_SHARED_BYTES and torch.cuda.device_count() > 1:
        return Check("shared memory", WARNING, found, "NCCL may need more: start the container with --shm-size=1g.")
    return found


def _compiler() -> Check:
    name = os.environ.get("CXX", "g++")
    if path := shutil.which(name):
        return Check("C++ compiler", OK, path)
    return Check("C++ compiler", WARNING, f"{name} is not on PATH", "Install g++ to use compile=True on the CPU.")
