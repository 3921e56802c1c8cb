"""vmap for ragged batches in PyTorch."""

from nestvmap.errors import (
    FallbackError,
    MultiLevelError,
    MutationError,
    NestvmapError,
    PerformanceWarning,
    RaggedShapeError,
    SplitError,
)
from nestvmap.nested import Jagged, jagged
from nestvmap.transform import vmap
