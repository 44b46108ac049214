"""Group normalisation, as in diffusion models. Run: python examples/group_norm.py"""

import numpy as np

import te_ops
from te_ops.lang import topi
from te_ops.testing import check_gradients, check_op


@te_ops.op
def group_norm(x, gamma, beta, *, groups=32, epsilon=1e-5):
    """Standardise each image's groups of channels, in NCHW, then scale and shift each channel."""
    wide = x.astype("float32").reshape(x.shape[0], groups, -1)
    centered = wide - wide.mean(axis=-1, keepdims=True)
    inv_std = topi.rsqrt((centered * centered).mean(axis=-1, keepdims=True) + epsilon)
    standard = (centered * inv_std).reshape(x.shape)
    return (standard * gamma[:, None, None] + beta[:, None, None]).astype(x.dtype)


def reference(x, gamma, beta, *, groups=32, epsilon=1e-5):
    rows = x.reshape(len(x), groups, -1)
    standard = (rows - rows.mean(-1, keepdims=True)) / np.sqrt(
        rows.var(-1, keepdims=True) + epsilon
    )
    return standard.reshape(x.shape) * gamma[:, None, None] + beta[:, None, None]


def main():
    random = np.random.default_rng(0)
    x = random.standard_normal((4, 64, 12, 12), "float32")
    gamma, beta = random.standard_normal((2, 64), "float32")
    check_op(group_norm, reference, x, gamma, beta)
    check_gradients(group_norm, x, gamma, beta, order=1)
    print("group_norm matches its reference, and its gradients match finite differences")
    print(te_ops.vjp(group_norm).compile(x, gamma, beta, x).explain())


if __name__ == "__main__":
    main()
