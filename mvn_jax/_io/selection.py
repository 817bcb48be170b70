"""Which columns of the files are used, and where they are in each."""

from collections.abc import Callable, Sequence

from mvn_jax._io.notation import BLANK, NUMBERS
from mvn_jax._io.source import FileSource
from mvn_jax._io.text import Message, listing, option, quoted

NOT_SELECTED = "not selected"


def choose_columns(
    sources: Sequence[FileSource], columns: list[str] | None, exclude: list[str], weights: list[str]
) -> tuple[list[str], dict[str, str]]:
    """The names of the columns to use, and why each of the others is left out."""
    for source in sources if columns is None else []:
        unwanted = set(map(_finder(source.names), exclude))
        if blank := [j for j, k in enumerate(source.kinds) if k == BLANK and j not in unwanted]:
            source.look_further(blank)
    kinds = _kinds(sources)
    names, label = list(kinds), sources[0].label

    def resolve(wanted: Sequence[str]) -> list[str]:
        return [names[j] for j in positions(wanted, names, label)]

    usable = NUMBERS if NUMBERS in kinds.values() else BLANK  # A header alone is an empty table.
    reasons = {name: kind for name, kind in kinds.items() if kind != usable}
    if columns is not None:
        given = set(resolve(columns))
        if len(given) < len(columns):
            raise ValueError(
                Message(option(columns=[...]), " names a column twice. Name each once.")
            )
        reasons = {name: NOT_SELECTED for name in names if name not in given}
    reasons |= dict.fromkeys(resolve(exclude), "excluded")
    reasons |= dict.fromkeys(resolve(weights), "the weights")
    used = [name for name in resolve(columns or names) if name not in reasons]
    left_out = {name: reasons[name] for name in names if name in reasons}
    if not used:
        found = f"{label} has no numeric column to use. Left out: {with_reasons(left_out)}."
        remedy = " Check that it is a table with one variable in each column, or name them with "
        raise ValueError(Message(found, remedy, option(columns=[...]), "."))
    return used, left_out


def with_reasons(left_out: dict[str, str]) -> str:
    return listing([f"{quoted(name)} ({why})" for name, why in left_out.items()])


def _kinds(sources: Sequence[FileSource]) -> dict[str, str]:
    """Every column of any file. One that is numeric in some file must be so in all of them."""
    kinds: dict[str, str] = {}
    for source in sources:
        known, find, own = list(kinds), _finder(list(kinds)), set(source.names)
        for name, kind in zip(source.names, source.kinds, strict=True):
            match = find(name)
            if match is not None and name not in kinds and known[match] not in own:
                name = known[match]
            if kind == NUMBERS or kinds.get(name, BLANK) == BLANK:
                kinds[name] = kind
    return kinds


def locate(wanted: list[str], source: FileSource, sources: Sequence[FileSource]) -> list[int]:
    """Where the wanted columns are in one of several files."""
    try:
        return positions(wanted, source.names, source.label)
    except ValueError as error:
        lacking = set(wanted) - set(source.names)
        other = max(sources, key=lambda other: len(lacking.intersection(other.names)))
        first, second = sorted([source, other], key=sources.index)
        found = f"{second.label} does not match {first.label}: {error}"
        remedy = " Give the files the same columns, or choose those they share with "
        raise ValueError(Message(found, remedy, option(columns=[...]), ".")) from None


def positions(wanted: Sequence[str], names: list[str], label: str) -> list[int]:
    find, found = _finder(names), []
    for name in wanted:
        if (position := find(name)) is None:
            there = listing([quoted(other) for other in names])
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
