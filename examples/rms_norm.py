"""RMS normalisation, as in Llama. Run: python examples/rms_norm.py"""

import numpy as np

import te_ops
from te_ops.lang import topi
from te_ops.testing import check_gradients, check_op


@te_ops.op
def rms_norm(x, gain, *, epsilon=1e-6):
    """x/sqrt(mean(x²) + epsilon)·gain, over the last axis."""
    wide = x.astype("float32")
    inv_rms = topi.rsqrt((wide * wide).mean(axis=-1, keepdims=True) + epsilon)
    return (wide * inv_rms * gain).astype(x.dtype)


def reference(x, gain, *, epsilon=1e-6):
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + epsilon) * gain


def main():
    random = np.random.default_rng(0)
    x = random.standard_normal((8, 32, 768), "float32")
    gain = random.standard_normal(768, "float32")
    check_op(rms_norm, reference, x, gain)
    check_gradients(rms_norm, x, gain, order=1)
    print("rms_norm matches its reference, and its gradients match finite differences")
    print(te_ops.vjp(rms_norm).compile(x, gain, x).explain())


if __name__ == "__main__":
    main()
