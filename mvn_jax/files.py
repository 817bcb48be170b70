"""What a program that reads and writes users' files needs, beside `read`."""

from mvn_jax._display.json_text import to_json
from mvn_jax._io.atomic import atomic_write
from mvn_jax._io.scratch import remove_all as remove_temporary_files
from mvn_jax._io.selection import positions as find_columns
from mvn_jax._io.text import as_flags
from mvn_jax._runtime.extras import require

__all__ = [
    "as_flags",
    "atomic_write",
    "find_columns",
    "picture_formats",
    "remove_temporary_files",
    "to_json",
]


def picture_formats() -> list[str]:
    """The suffixes that a figure can be saved with. It raises without the `plot` extra."""
    return list(
        require("matplotlib.backend_bases", "plot").FigureCanvasBase.get_supported_filetypes()
    )
