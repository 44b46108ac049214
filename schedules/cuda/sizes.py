"""What the rules ask about sizes, which may be known only at run time. None makes a condition."""

from functools import reduce

from te_ops._symbolic.size import Size, example, floor_divide, gcd, hint

# A kernel should be fast at sizes up to this many times its hints.
_HEADROOM = 16
# An example that is this many times the hint shows the hint to be wrong.
_HINT_ERROR = 100


def ceil_div(number: int, divisor: int) -> int:
    """For a positive divisor."""
    return floor_divide(number - 1, divisor) + 1


def expected(size: int) -> int:
    """The hint, unless the example is far larger: for a choice that is very slow if that is low."""
    return example(size) if example(size) > _HINT_ERROR * hint(size) else hint(size)


def ample(size: int) -> int:
    """The top of the range to be fast in: for a choice that costs little on less data.

    Small calls take about as long as their launches, however those are shaped.
    """
    return expected(size) * _HEADROOM if isinstance(size, Size) else size


def common_factor(number: int, *sizes: int) -> int:
    """The largest divisor of a positive int that is proved to divide each of the sizes."""
    return reduce(gcd, sizes, number)


def split_constant(size: int) -> tuple[int, int]:
    """`n + 2` is n and 2."""
    if not isinstance(size, Size):
        return 0, size
    monomial, factor = size.terms[-1]
    return (size, 0) if monomial else (size - factor, factor)


def about(size: int) -> str:
    """A count for `explain`, in which a formula would say little."""
    return f"about {hint(size)}" if isinstance(size, Size) else str(size)
