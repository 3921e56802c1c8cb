"""The errors and the warning that users see."""


class NestvmapError(RuntimeError):
    """Base class of nestvmap's errors."""


class RaggedShapeError(NestvmapError):
    """Shapes, ranks or dtypes do not fit together, in one example or across the batch."""


class RaggedIndexError(RaggedShapeError, IndexError):
    """A shape error that torch raises as `IndexError`, so that handlers for that still apply."""


class RaggedValueError(RaggedShapeError, ValueError):
    """The same for `ValueError`, which torch's own vmap raises for unequal batch sizes."""


class FallbackError(NestvmapError):
    """Something had to run example by example, and `fallback="error"` forbids that."""


class SplitError(NestvmapError):
    """Python went different ways for different examples, and `split="error"` forbids that."""


class MultiLevelError(NestvmapError):
    """A ragged vmap was called inside a dense vmap of torch's."""


class MutationError(NestvmapError):
    """BatchNorm, or with `fallback="error"` any op, wrote to a tensor that all examples share."""


class PerformanceWarning(UserWarning):
    """The result is right, but part of the function did not run as one batch."""
