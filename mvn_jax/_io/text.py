"""Text from a file, made safe to show."""


def printable(text: str) -> str:
    """Escape control characters, so that a name or a cell cannot steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quoted(text: str, limit: int = 60) -> str:
    """A name or a cell as messages show it."""
    return f"'{printable(text[:limit])}{'...' if len(text) > limit else ''}'"
