"""Files in, chunks of float64 rows out. Each format imports its library only when it is met."""

from mvn_jax._io.atomic import atomic_write
from mvn_jax._io.filling import write_filled
from mvn_jax._io.profile import ColumnProfile
from mvn_jax._io.selection import Selection
from mvn_jax._io.table import Chunk, Table, open_table
from mvn_jax._io.text import printable

__all__ = [
    "Chunk",
    "ColumnProfile",
    "Selection",
    "Table",
    "atomic_write",
    "open_table",
    "printable",
    "write_filled",
]
