"""Dropout, a residual and layer norm, as in BERT. Run: python examples/dropout_add_norm.py"""

import numpy as np

import te_ops
from te_ops.lang import random, topi
from te_ops.testing import check_gradients, check_op


@te_ops.op
def dropout(x, seed, *, p=0.1):
    """Zeroes a share p of x. The gradient draws the mask again, so only the seed is saved."""
    return topi.where(random(seed, x.shape) >= p, x / (1 - p), 0)


@te_ops.op
def dropout_add_norm(x, residual, gamma, beta, seed, *, p=0.1, epsilon=1e-5):
    """layer_norm(dropout(x) + residual), over the last axis. Pass a new seed at each call."""
    total = dropout(x.astype("float32"), seed, p=p) + residual
    centered = total - total.mean(axis=-1, keepdims=True)
    inv_std = topi.rsqrt((centered * centered).mean(axis=-1, keepdims=True) + epsilon)
    return (centered * inv_std * gamma + beta).astype(x.dtype)


def reference(x, residual, gamma, beta, seed, *, p=0.1, epsilon=1e-5):
    total = x * dropout(np.ones_like(x), seed, p=p) + residual
    mean, variance = total.mean(axis=-1, keepdims=True), total.var(axis=-1, keepdims=True)
    return (total - mean) / np.sqrt(variance + epsilon) * gamma + beta


def main():
    normal = np.random.default_rng(0).standard_normal
    x, residual = normal((2, 8, 32, 768), "float32")
    inputs = x, residual, *normal((2, 768), "float32"), np.array(42)
    check_op(dropout_add_norm, reference, *inputs)
    check_gradients(dropout_add_norm, *inputs, order=1)
    print("dropout_add_norm matches its reference, and its gradients match finite differences")
    print(te_ops.vjp(dropout_add_norm).compile(*inputs, x).explain())


if __name__ == "__main__":
    main()
