"""Gives the IR's types their `str` and `repr`."""

_REPR_LENGTH = 200


class Printable:
    """`str` is the printer's pseudo-code, and `repr` is the start of that on one line."""

    __slots__ = ()

    def __str__(self) -> str:
        # The printer imports the types.
        from te_ops._ir.printer import to_text

        return to_text(self)

    def __repr__(self) -> str:
        text = "; ".join(line.strip() for line in str(self).splitlines()).replace(":; ", ": ")
        short = text if len(text) <= _REPR_LENGTH else f"{text[:_REPR_LENGTH]}..."
        return f"<{type(self).__name__} {short}>"
