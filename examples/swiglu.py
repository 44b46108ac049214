"""SwiGLU, on the two halves of one projection's output. Run: python examples/swiglu.py"""

import numpy as np

import te_ops
from te_ops.lang import topi
from te_ops.testing import check_gradients, check_op


@te_ops.op
def swiglu(packed):
    """gate·sigmoid(gate)·up, where gate and up are the halves of the last axis."""
    wide, half = packed.astype("float32"), packed.shape[-1] // 2
    gate, up = wide[..., :half], wide[..., half:]
    return (gate * topi.sigmoid(gate) * up).astype(packed.dtype)


def reference(packed):
    gate, up = np.split(packed, 2, axis=-1)
    return gate / (1 + np.exp(-gate)) * up


def main():
    packed = np.random.default_rng(0).standard_normal((64, 1024), "float32")
    check_op(swiglu, reference, packed)
    check_gradients(swiglu, packed, order=1)
    print("swiglu matches its reference, and its gradients match finite differences")
    print(te_ops.vjp(swiglu).compile(packed, swiglu(packed)).explain())


if __name__ == "__main__":
    main()
