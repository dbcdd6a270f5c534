"""The fused operators as Triton kernels, safe to capture in a CUDA graph.

Nothing here reads the device from the host, and a launch depends on shapes alone. Call each operator once eagerly
before capturing it, and use one stream at a time on a device. `device` says what may precede a kernel.
"""

from .encoder import encoder_layer
from .norm import rms_norm
from .paged import attention
from .projection import linear, pack
from .sampling import sample

__all__ = ["attention", "encoder_layer", "linear", "pack", "rms_norm", "sample"]
