"""A Relax program that calls te-ops between TVM's own ops. Run: python examples/in_relax.py"""

import numpy as np
import tvm
from tvm.script import ir as I
from tvm.script import relax as R

import te_ops.relax
from te_ops.lang import const, topi
from te_ops.testing import assert_close


@te_ops.op
def rms_norm(x, gain, *, epsilon=1e-6):
    mean_square = topi.sum(x * x, axis=-1, keepdims=True) / const(x.shape[-1], x.dtype)
    return x * topi.rsqrt(mean_square + epsilon) * gain


def program():
    @I.ir_module
    class Classifier:
        @R.function
        def main(
            x: R.Tensor((32, 64), "float32"),
            gain: R.Tensor((64,), "float32"),
            weight: R.Tensor((64, 10), "float32"),
        ):
            with R.dataflow():
                normal = te_ops.relax.call(rms_norm, x, gain, epsilon=1e-5)
                scores = R.matmul(normal, weight)
                best = te_ops.relax.call(te_ops.ops.top_k, scores, k=3)
                R.output(best)
            return best

    return Classifier


def reference(x, gain, weight):
    scores = (x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gain) @ weight
    classes = np.argsort(-scores)[:, :3]
    return np.take_along_axis(scores, classes, -1), classes.astype("int32")


def main():
    module = program()
    print(module)
    executable = tvm.compile(te_ops.relax.link(module), "llvm")
    machine = tvm.relax.VirtualMachine(executable, tvm.cpu())

    random = np.random.default_rng(0)
    inputs = [random.standard_normal(shape, "float32") for shape in [(32, 64), (64,), (64, 10)]]
    scores, classes = machine["main"](*map(tvm.runtime.tensor, inputs))
    assert_close((scores.numpy(), classes.numpy()), reference(*inputs))
    print("the program matches NumPy; the first row's best classes are", classes.numpy()[0])


if __name__ == "__main__":
    main()
