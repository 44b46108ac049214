"""An embedding, whose derived gradient is a scatter-add. Run: python examples/embedding.py"""

import numpy as np

import te_ops
from te_ops.testing import check_gradients, check_op


@te_ops.op
def embedding(table, tokens):
    """Each token's row of the table, which is (vocabulary, width)."""
    return table[tokens]


def reference(table, tokens):
    return np.take(table, tokens, axis=0)


def main():
    random = np.random.default_rng(0)
    table = random.standard_normal((1000, 256), "float32")
    tokens = random.integers(1000, size=(8, 128))
    check_op(embedding, reference, table, tokens)
    check_gradients(embedding, table, tokens, order=1)
    print("embedding matches its reference, and its gradient matches finite differences")
    print(te_ops.vjp(embedding).compile(table, tokens, embedding(table, tokens)).explain())


if __name__ == "__main__":
    main()
