"""What te-ops knows of each dtype, in one table. Elsewhere a dtype goes by its name."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Dtype:
    name: str
    kind: Literal["bool", "int", "uint", "float"]
    itemsize: int
    #: Its `DLDataTypeCode`.
    dlpack_code: int
    #: How an exported kernel's header spells an element.
    c_type: str
    #: Whether NumPy has it. The others are ml_dtypes'.
    in_numpy: bool = True
    #: A float's stored bits of significand, and its largest finite value.
    fraction_bits: int = 0
    largest: float = 0
    #: The error that `te_ops.testing` allows, as a share of a result's size. For 16 bits it is two
    #: units in the last place, and for 8 one. Wider floats have room for a long sum and a chain of
    #: roundings.
    tolerance: float = 0
    #: Whether a cast from beyond its range gives `largest`, for want of an infinity.
    saturates: bool = False

    @property
    def unsigned(self) -> str:
        """The unsigned integer of the same width."""
        return f"uint{8 * self.itemsize}"

    @property
    def infinity_bits(self) -> int:
        """For a float that has an infinity: the exponent's bits, all set."""
        return (1 << 8 * self.itemsize - 1) - (1 << self.fraction_bits)


_TABLE = (
    Dtype("bool", "bool", 1, 6, "bool"),
    *(Dtype(f"int{8 * n}", "int", n, 0, f"int{8 * n}_t") for n in (1, 2, 4, 8)),
    *(Dtype(f"uint{8 * n}", "uint", n, 1, f"uint{8 * n}_t") for n in (1, 2, 4, 8)),
    Dtype("float8_e4m3fn", "float", 1, 10, "uint8_t", False, 3, 448.0, 0.125, saturates=True),
    Dtype("float8_e5m2", "float", 1, 12, "uint8_t", False, 2, 57344.0, 0.25),
    Dtype("float8_e8m0fnu", "float", 1, 14, "uint8_t", False, 0, 2.0**127, 0.5),
    Dtype("bfloat16", "float", 2, 4, "uint16_t", False, 7, 3.3895313892515355e38, 1.6e-2),
    Dtype("float16", "float", 2, 2, "uint16_t", True, 10, 65504.0, 2e-3),
    Dtype("float32", "float", 4, 2, "float", True, 23, 3.4028234663852886e38, 1e-5),
    Dtype("float64", "float", 8, 2, "double", True, 52, 1.7976931348623157e308, 1e-11),
)

DTYPES = {dtype.name: dtype for dtype in _TABLE}


def _names(*kinds: str, itemsizes: tuple[int, ...] = (1, 2, 4, 8)) -> tuple[str, ...]:
    return tuple(d.name for d in _TABLE if d.kind in kinds and d.itemsize in itemsizes)


SIGNED = _names("int")
UNSIGNED = _names("uint")
INTEGERS = SIGNED + UNSIGNED
#: These are computed in float32, and rounded after each operation.
HALVES = _names("float", itemsizes=(2,))
#: These are only moved, chosen among, cast and reinterpreted.
FLOAT8 = _names("float", itemsizes=(1,))
#: The dtypes to compute in.
ARITHMETIC = tuple(name for name in DTYPES if name not in FLOAT8)
#: The dtypes that NumPy lacks. They cross into and out of it as their bits.
FROM_ML_DTYPES = tuple(dtype.name for dtype in _TABLE if not dtype.in_numpy)


def storage_dtype(dtype: str) -> str:
    """What a kernel loads and stores: the bits, for a boolean and for a float narrower than C's."""
    return DTYPES[dtype].unsigned if dtype in ("bool", *HALVES, *FLOAT8) else dtype
