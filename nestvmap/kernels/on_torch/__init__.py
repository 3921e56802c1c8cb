"""Kernels composed of torch ops, tuned for the CPU. They read the lengths on the host."""

from nestvmap.kernels.on_torch.attend import *  # noqa: F403
from nestvmap.kernels.on_torch.matmul import *  # noqa: F403
from nestvmap.kernels.on_torch.order import *  # noqa: F403
from nestvmap.kernels.on_torch.pair import *  # noqa: F403
from nestvmap.kernels.on_torch.segment import *  # noqa: F403
