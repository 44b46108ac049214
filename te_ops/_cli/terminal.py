"""Lets every command work in any locale, though the formulas have symbols such as Σ."""

import codecs
import io
import sys

_IN_ASCII = {
    "·": "*",
    "×": "x",
    "−": "-",
    "²": "^2",
    "‖": "||",
    "…": "...",
    "≤": "<=",
    "≥": ">=",
    "∞": "inf",
    "Σ": "sum ",
    "µ": "u",
    "μ": "mu",
    "ρ": "rho",
    "σ": "sigma",
}
_HANDLER = "te_ops.spell_out"


def print_anything() -> None:
    codecs.register_error(_HANDLER, _spell_out)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=_HANDLER)


def as_typed(name: str) -> str:
    """A name from the command line, with any bytes that the locale could not decode as UTF-8."""
    return name.encode(errors="surrogateescape").decode(errors="surrogateescape")


def _spell_out(error: UnicodeError) -> tuple[str | bytes, int]:
    if not isinstance(error, UnicodeEncodeError):
        raise error
    character, after = error.object[error.start], error.start + 1
    if "\udc80" <= character <= "\udcff":  # A byte of a path that the locale could not decode.
        return character.encode(errors="surrogateescape"), after
    return _IN_ASCII.get(character) or character.encode("ascii", "backslashreplace"), after
