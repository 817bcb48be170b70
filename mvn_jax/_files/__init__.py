"""Files in, chunks of float64 rows out. Each format imports its library only when it is met."""

from .atomic import atomic_write
from .filling import write_filled
from .profile import ColumnProfile
from .selection import Selection
from .table import Chunk, Table, open_table
from .text import printable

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
