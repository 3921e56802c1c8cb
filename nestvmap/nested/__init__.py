"""The container layer: the partition, `Jagged` and conversions to and from it."""

from nestvmap.nested import tree  # noqa: F401 (registers the pytree node)
from nestvmap.nested.container import Jagged
from nestvmap.nested.convert import from_nested, jagged
from nestvmap.nested.packing import pack
from nestvmap.nested.partition import Partition

__all__ = ["Jagged", "Partition", "from_nested", "jagged", "pack"]
