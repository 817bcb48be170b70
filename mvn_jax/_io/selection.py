"""Which columns of the files are used."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mvn_jax._io.notation import BLANK, NUMBERS
from mvn_jax._io.source import Source
from mvn_jax._io.text import quoted


@dataclass(frozen=True)
class Selection:
    columns: tuple[str, ...] | None = None  # Exactly these, in this order; by default the numeric.
    exclude: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()  # Numbers or words that mark a gap.
    weights: str | None = None


def choose_columns(
    sources: Sequence[Source], selection: Selection
) -> tuple[list[str], dict[str, str]]:
    """The names of the columns to use, and why each of the others is left out."""
    kinds = _kinds(sources)
    names, label = list(kinds), sources[0].label

    def resolve(wanted: Sequence[str]) -> list[str]:
        return [names[j] for j in positions(wanted, names, label)]

    reasons = {name: kind for name, kind in kinds.items() if kind not in (NUMBERS, BLANK)}
    if selection.columns is not None:
        given = set(resolve(selection.columns))
        if len(given) < len(selection.columns):
            raise ValueError(f"{label}: --columns names a column twice. Name each once.")
        reasons = {name: "not selected" for name in names if name not in given}
    reasons |= dict.fromkeys(resolve(selection.exclude), "excluded")
    if selection.weights is not None:
        reasons[resolve([selection.weights])[0]] = "the weights"
    used = [name for name in resolve(selection.columns or names) if name not in reasons]
    left_out = {name: reasons[name] for name in names if name in reasons}
    if not used:
        found = _listing([f"{quoted(name)} ({why})" for name, why in left_out.items()])
        raise ValueError(
            f"{label} has no numeric column to use. Left out: {found}. Check that it is a table"
            " with one variable in each column, or name the columns with --columns."
        )
    return used, left_out


def _kinds(sources: Sequence[Source]) -> dict[str, str]:
    """Every column of any file. One that is numeric in some file must be so in all of them."""
    kinds: dict[str, str] = {}
    for source in sources:
        known, find = list(kinds), _finder(list(kinds))
        for name, kind in zip(source.names, source.kinds, strict=True):
            match = find(name)
            if match is not None and name not in kinds and known[match] not in source.names:
                name = known[match]
            if kind == NUMBERS or kinds.get(name, BLANK) == BLANK:
                kinds[name] = kind
    return kinds


def positions(wanted: Sequence[str], names: list[str], label: str) -> list[int]:
    find, found = _finder(names), []
    for name in wanted:
        if (position := find(name)) is None:
            there = _listing([quoted(other) for other in names])
            raise ValueError(f"{label} has no column {quoted(name)}. Its columns are {there}.")
        found.append(position)
    return found


def _finder(names: list[str]) -> Callable[[str], int | None]:
    """Looks a name up exactly, or else ignoring case and padding if that leaves one match."""
    exact = {name: j for j, name in enumerate(names)}
    loose: dict[str, int | None] = {}
    for name, j in exact.items():
        loose[name.casefold()] = None if name.casefold() in loose else j
    return lambda name: exact.get(name, loose.get(name.strip().casefold()))


def _listing(items: list[str], limit: int = 40) -> str:
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more
