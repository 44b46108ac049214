"""AdamW, in place and in one pass. Run: python examples/adamw.py"""

import numpy as np

import te_ops
from te_ops.lang import topi
from te_ops.testing import assert_close


@te_ops.op
def adamw(weight, mean, square, grad, step, lr, beta1, beta2, epsilon, decay):
    """The weight, and the running means of grad and grad², after `step`, which counts from 1.

    The hyperparameters are inputs rather than attributes, so a schedule compiles nothing.
    """
    w, m, v, g = (x.astype("float32") for x in (weight, mean, square, grad))
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g * g
    step_size = lr / (1 - beta1**step)
    rms = topi.sqrt(v) * topi.rsqrt(1 - beta2**step)
    w = (1 - lr * decay) * w - step_size * m / (rms + epsilon)
    return w.astype(weight.dtype), m.astype(mean.dtype), v.astype(square.dtype)


def main():
    target = np.random.default_rng(0).uniform(-1, 1, (256, 768)).astype("float32")
    state = weight, _, _ = tuple(np.zeros_like(target) for _ in range(3))
    settings = 0.9, 0.999, 1e-8, 0.01
    for step, lr in enumerate(np.linspace(0.1, 0, 300).tolist(), start=1):
        adamw(*state, weight - target, step, lr, *settings, out=state)
    assert_close(weight, target, tolerance=1e-2)
    print("adamw has found the minimum of |weight − target|²")
    print(adamw.compile(*state, target, step, lr, *settings).explain())


if __name__ == "__main__":
    main()
