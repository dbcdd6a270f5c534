"""What the processor that Numba compiles for can do. `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` override the host."""

import platform

from numba.core import codegen, config

_listed = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
FEATURES = frozenset(feature[1:] for feature in _listed.split(",") if feature.startswith("+"))

LANES = 16 if "avx512f" in FEATURES else 8 if "avx" in FEATURES else 4
"""Float32 values in one vector register."""

REGISTERS = 32 if "avx512f" in FEATURES or platform.machine() in ("aarch64", "arm64") else 16

HAS_BF16_DOT = "avx512bf16" in FEATURES
HAS_AMX = "amx-bf16" in FEATURES
