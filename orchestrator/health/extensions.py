"""Whether the compiled packages that a model may bring keep to PyTorch's stable ABI."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from importlib import metadata
from importlib.util import find_spec

from orchestrator_workers import releases

from .check import OK, PROBLEM, SKIPPED, WARNING, Check, attempt

_PART_OF_TORCH = ("torch", "triton")
_NEEDS_TORCH = re.compile(r"torch(?![\w.-])(?!.*\bextra\b)", re.IGNORECASE)


def installed() -> list[str]:
    """The import names of packages that require torch and hold a binary."""
    names = set()
    for package in metadata.distributions():
        if any(map(_NEEDS_TORCH.match, package.requires or ())):
            names |= {file.parts[0].partition(".")[0] for file in package.files or () if file.suffix == ".so"}
    return sorted(name for name in names if name.isidentifier() and name not in _PART_OF_TORCH)


def checks(named: Sequence[str]) -> Iterator[Check]:
    """`named` are import names or paths. Nothing of them is imported."""
    names = list(named) or installed()
    if not names:
        yield Check("extensions", OK, "no installed package has both a binary and a need for torch")
    elif find_spec("torch_abi_audit") is None:
        yield Check("extensions", WARNING, f"not audited: {', '.join(names)}", "Run: pip install torch-abi-audit")
    else:
        advice = "Give an import name or a path. The audit also needs nm, from binutils."
        for name in names:
            yield attempt(f"extension {name}", advice, partial(_audit, name))


def _audit(name: str) -> Check:
    import torch_abi_audit

    report, own = torch_abi_audit.inspect_package(name), releases.installed("torch")
    outcome = partial(Check, f"extension {name}")
    if report.torch_verdict == "error":
        raise OSError(report.error or next(e.error for e in (*report.extensions, *report.bundled_libs) if e.error))
    if report.torch_verdict == "no-torch":
        return outcome(SKIPPED, "it has no binary that calls torch")
    least = report.min_torch_version
    needs = (
        f"it needs torch {least} or later"
        + ", perhaps a newer one than the audit knows" * report.has_unknown_shim_symbols
    )
    if least and releases.release(least) > releases.release(own):
        return outcome(PROBLEM, f"{needs}, and this is {own}", "Upgrade torch, or install an older build of it.")
    if report.torch_verdict == "torch-stable":
        return outcome(OK, f"it keeps to the stable ABI; {needs}" if least else "it keeps to the stable ABI")
    return outcome(
        WARNING,
        "it does not keep to the stable ABI, so it needs the very torch that it was built with",
        f"Make sure that it was built for torch {own}, and build it again whenever torch changes.",
    )
