"""Rotary position embedding (RoPE), as in Llama. Run: python examples/rope.py"""

import numpy as np

import te_ops
from te_ops.lang import topi
from te_ops.testing import check_gradients, check_op


@te_ops.op
def rope(x, cos, sin):
    """Turns each pair (x[i], x[i + width/2]) by an angle that depends on its position and on i.

    x is (batch, length, heads, width), and the angles' cos and sin are (length, width/2).
    """
    wide, half = x.astype("float32"), x.shape[-1] // 2
    real, imaginary = wide[..., :half], wide[..., half:]
    cos, sin = cos[:, None], sin[:, None]
    turned = real * cos - imaginary * sin, real * sin + imaginary * cos
    return topi.concatenate(turned, axis=-1).astype(x.dtype)


def tables(length, width, base=10_000):
    angles = np.outer(np.arange(length), base ** -(np.arange(0, width, 2) / width))
    return np.cos(angles).astype("float32"), np.sin(angles).astype("float32")


def reference(x, cos, sin):
    real, imaginary = np.split(x, 2, axis=-1)
    turned = (real + 1j * imaginary) * (cos + 1j * sin)[:, None]
    return np.concatenate([turned.real, turned.imag], axis=-1)


def main():
    x = np.random.default_rng(0).standard_normal((2, 128, 12, 64), "float32")
    cos, sin = tables(128, 64)
    check_op(rope, reference, x, cos, sin)
    check_gradients(rope, x, cos, sin, order=1, wrt=[0])
    print("rope matches its reference, and its gradient matches finite differences")
    print(te_ops.vjp(rope, wrt=0).compile(x, cos, sin, x).explain())


if __name__ == "__main__":
    main()
