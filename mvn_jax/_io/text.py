"""The text of messages: what comes from a file is made safe, and options have two spellings."""

import re
from typing import Self


def legible(text: str) -> str:
    """Bytes that were not text in the file's encoding, as escapes such as \\xe9."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def printable(text: str) -> str:
    """Escape control characters, so that a name or a cell cannot steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quoted(text: str, limit: int = 60) -> str:
    """A name or a cell as messages show it."""
    return f"'{printable(text[:limit])}{'...' if len(text) > limit else ''}'"


def listing(items: list[str], limit: int = 40) -> str:
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more


class Message(str):
    """Its parts joined. It also keeps them as the command spells them, so none is rewritten."""

    flags: str

    def __new__(cls, *parts: str, flags: str = "") -> Self:
        message = super().__new__(cls, "".join(parts))
        message.flags = flags or "".join(map(as_flags, parts))
        return message


def option(**values: object) -> Message:
    """Options of `read`, in Python and on the command line. `...` stands for any value."""
    python = ", ".join(f"{name}={value!r}" for name, value in values.items())
    flags = " ".join(f"--{name}={value}" for name, value in values.items())
    flags = re.sub(r"=\[?Ellipsis|[][']|(?<=,) ", "", flags)
    return Message(f"mvn.read(..., {python.replace('Ellipsis', '...')})", flags=flags)


def as_flags(message: str | BaseException) -> str:
    """A note of a `Table`, or any error, with the options of `read` named as the command's flags.

    >>> as_flags(ValueError(Message("Use ", option(missing=[-9]), ".")))
    'Use --missing=-9.'
    """
    text = message.args[0] if isinstance(message, BaseException) and message.args else message
    return text.flags if isinstance(text, Message) else str(message)
