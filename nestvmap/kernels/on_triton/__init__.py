"""GPU kernels in Triton. None waits for the device, and none is recompiled for new lengths."""

from nestvmap.kernels.on_triton.attend import *  # noqa: F403
from nestvmap.kernels.on_triton.copy import *  # noqa: F403
from nestvmap.kernels.on_triton.matmul import *  # noqa: F403
from nestvmap.kernels.on_triton.noise import *  # noqa: F403
from nestvmap.kernels.on_triton.order import *  # noqa: F403
from nestvmap.kernels.on_triton.pair import *  # noqa: F403
from nestvmap.kernels.on_triton.segment import *  # noqa: F403
