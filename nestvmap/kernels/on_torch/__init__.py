"""Kernels composed of torch ops. They plan by the host's copy of the lengths."""

from nestvmap.kernels.on_torch.attend import *  # noqa: F403
from nestvmap.kernels.on_torch.matmul import *  # noqa: F403
from nestvmap.kernels.on_torch.noise import *  # noqa: F403
from nestvmap.kernels.on_torch.order import *  # noqa: F403
from nestvmap.kernels.on_torch.pair import *  # noqa: F403
from nestvmap.kernels.on_torch.segment import *  # noqa: F403
