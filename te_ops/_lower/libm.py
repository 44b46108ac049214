"""Gives an extern call of a C maths function the types that the function is declared with.

TVM declares an extern function with the types of the call, so `erfc` of a float32 would pass a
float to code that reads a double. Here it becomes `erfcf`, as it would with <tgmath.h>.
"""

from typing import Any

from tvm import ir, tirx

from te_ops._errors import BadType
from te_ops._spec import ITEMSIZE, is_float

# A signature is the result's type and then the parameters'. `f` is the function's own float type,
# `d` a double, `i` an int, `l` a long, and `-` a pointer or void.
_FUNCTIONS = {
    "ff": (
        "acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp10 exp2 expm1 fabs "
        "floor gamma j0 j1 lgamma log log10 log1p log2 logb nearbyint rint round roundeven "
        "significand sin sinh sqrt tan tanh tgamma trunc y0 y1"
    ),
    "fff": "atan2 copysign drem fdim fmax fmin fmod hypot nextafter pow remainder scalb",
    "ffff": "fma",
    "ffi": "ldexp scalbn",
    "ffl": "scalbln",
    "fif": "jn yn",
    "if": "ilogb",
    "id": "finite isinf isnan",  # CUDA lacks their float variants, and widening is exact.
    "lf": "llrint llround lrint lround",
    "ff-": "frexp modf",
    "fff-": "remquo",
    "-f--": "sincos",
}
_SIGNATURES = {name: signature for signature, names in _FUNCTIONS.items() for name in names.split()}
_DTYPES = {"d": "float64", "i": "int32", "l": "int64"}
_EXTERN_CALLS = ("tirx.call_extern", "tirx.call_pure_extern")


def with_declared_types(call: Any) -> Any:
    """The call, with casts around it if it is of libm. Any other call stays as it is."""
    if call.op.name not in _EXTERN_CALLS:
        return call
    name, arguments = call.args[0].value, list(call.args)[1:]
    function = name[:-1] if name not in _SIGNATURES and name.endswith(("f", "l")) else name
    if not (signature := _SIGNATURES.get(function)):
        return call
    if len(arguments) != len(signature) - 1:
        raise BadType(f"C's {name} takes {len(signature) - 1} argument(s), got {len(arguments)}")

    values = list(zip(signature, [call, *arguments], strict=True))
    for kind, value in values:
        if kind != "-" and str(value.ty) not in ITEMSIZE:
            raise BadType(f"C's {name} takes and returns scalar numbers, not {value.ty}")
    # A pointer is to the type of the first operand, whatever the result is converted to.
    deciding = values[1:2] if "-" in signature else values
    floats = {str(value.ty) for kind, value in deciding if kind == "f" and is_float(str(value.ty))}
    is_named_single = name == f"{function}f" and "f" in signature
    is_single = is_named_single or (floats and "float64" not in floats)
    dtypes = _DTYPES | {"f": "float32" if is_single else "float64"}

    operands = [_cast(value, dtypes.get(kind)) for kind, value in values[1:]]
    symbol = ir.StringImm(f"{function}f" if is_single else function)
    if signature[0] == "-":
        return ir.Call(call.op, [symbol, *operands], ret_ty=call.ty)
    declared = ir.Call(call.op, [symbol, *operands], ret_ty=ir.PrimType(dtypes[signature[0]]))
    return _cast(declared, str(call.ty))


def _cast(value: Any, dtype: str | None) -> Any:
    return value if dtype in (None, str(value.ty)) else tirx.Cast(dtype, value)
