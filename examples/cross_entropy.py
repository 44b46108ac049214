"""A language model's loss. Run: python examples/cross_entropy.py"""

import numpy as np

import te_ops
from te_ops.lang import logsumexp, topi
from te_ops.testing import check_gradients, check_op


@te_ops.op
def cross_entropy(logits, labels, *, ignore_index=-100):
    """The mean of −log softmax(logits)[label], in float32, over the rows that are not ignored.

    logits is (tokens, vocabulary), and labels is (tokens,).
    """
    wide = logits.astype("float32")
    # This is never stored: the subscript below computes only the entries that it picks.
    log_softmax = wide - logsumexp(wide, axis=-1, keepdims=True)
    rows, kept = topi.arange(labels.shape[0], dtype="int64"), labels != ignore_index
    losses = -log_softmax[rows, topi.where(kept, labels, 0)]
    return topi.where(kept, losses, 0).sum() / kept.sum()


def reference(logits, labels, *, ignore_index=-100):
    softmax = np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)
    (rows,) = np.nonzero(labels != ignore_index)
    return -np.log(softmax[rows, labels[rows]]).mean()


def main():
    random = np.random.default_rng(0)
    logits, labels = random.standard_normal((64, 1000), "float32"), random.integers(1000, size=64)
    labels[:10] = -100
    check_op(cross_entropy, reference, logits, labels)
    check_gradients(cross_entropy, logits, labels, order=1)
    print("cross_entropy matches its reference, and its gradient matches finite differences")
    print(te_ops.grad(cross_entropy).compile(logits, labels).explain())


if __name__ == "__main__":
    main()
