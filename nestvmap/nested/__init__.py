"""The container layer: the partition, `Jagged` and conversions to and from it."""

from nestvmap.nested.container import Jagged
from nestvmap.nested.packing import from_nested, jagged, pack
from nestvmap.nested.partition import Partition

__all__ = ["Jagged", "Partition", "from_nested", "jagged", "pack"]
