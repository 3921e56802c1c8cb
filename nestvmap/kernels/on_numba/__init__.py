"""float32 CPU kernels, compiled by Numba on first use and cached on disk."""

from nestvmap.kernels.on_numba.attend import *  # noqa: F403
from nestvmap.kernels.on_numba.distance import *  # noqa: F403
from nestvmap.kernels.on_numba.matmul import *  # noqa: F403
from nestvmap.kernels.on_numba.noise import *  # noqa: F403
from nestvmap.kernels.on_numba.order import *  # noqa: F403
from nestvmap.kernels.on_numba.pair import *  # noqa: F403
from nestvmap.kernels.on_numba.segment import *  # noqa: F403
