"""What saving and recomputing cost. The unit is the time to read or write one byte."""

from torch import fx

from te_ops.torch._backend.graphs.nodes import byte_count, element_count, tensors_in, value_of

#: To hold a byte until backward. At 2, a value that a product reads is just worth holding, against
#: a pass that reads its operand and writes it again. A mask is just not, against reading floats.
_HOLD = 2
#: To allocate a tensor, and to pass it through autograd.
_TENSOR = 2048
#: For any op that is repeated, however small: it lengthens the kernel.
_OP = 64

#: For each element, by a word of the op's name.
_ARITHMETIC = {
    word: cost
    for cost, words in {
        1: "div reciprocal sqrt rsqrt remainder fmod quantize",
        2.5: "exp exp2 expm1 log log2 log10 log1p sigmoid silu elu",
        4: "erf erfc tanh gelu mish softplus",
        6: "uniform",
        8: "pow sin cos tan atan2 pool2d pool3d erfinv lgamma digamma",
    }.items()
    for word in words.split()
}
_ADD = 0.125


def of_holding(node: fx.Node) -> int:
    return _TENSOR + _HOLD * byte_count(node)


def of_computing(node: fx.Node) -> int:
    name = getattr(node.target, "__name__", "").partition(".")[0]
    each = max(_ARITHMETIC.get(word, _ADD) for word in name.split("_"))
    if name == "pow" and node.args[1] in (2, 3):
        each = _ADD
    return _OP + int(each * max(map(element_count, tensors_in(value_of(node)))))
