"""`lang.random` in NumPy, from the paper's description of Philox4x32-10."""

import math

import numpy as np


def philox(counter, key):
    """Four words from four and two. Each is an integer or an array of uint64s, below 2**32."""
    (a, b, c, d), (k, l) = counter, key  # noqa: E741
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(a * 0xD2511F53, 2**32), divmod(c * 0xCD9E8D57, 2**32)
        a, b, c, d = high1 ^ b ^ k, low1, high0 ^ d ^ l, low0
        k, l = (k + 0x9E3779B9) % 2**32, (l + 0xBB67AE85) % 2**32  # noqa: E741
    return a, b, c, d


def uniform(seed, shape, stream=0, start=0):
    """The values at the positions from `start` on."""
    position = np.arange(math.prod(shape), dtype="uint64") + np.uint64(start)
    block, seed, stream = position // 4, int(seed) % 2**64, int(stream) % 2**64
    counter = block % 2**32, block >> 32, stream % 2**32, stream >> 32
    words = philox(counter, (seed % 2**32, seed >> 32))
    word = np.choose((position % 4).astype("int64"), words)
    return ((word >> 8) / 2**24).astype("float32").reshape(shape)
