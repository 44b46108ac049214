"""Guards under PyTorch's autograd and compiler."""

import numpy as np
import pytest

import te_ops

torch = pytest.importorskip("torch")

from te_ops.torch import wrap  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:.*cannot guard")


class Layer(torch.nn.Module):
    def gain(self):
        return 2.0 if self.training else 5.0

    def forward(self, x):
        self.last = x * x
        return self.last * self.gain()


def test_training_follows_a_modules_mode():
    layer, x = Layer(), torch.ones(2, requires_grad=True)
    wrapped = wrap(te_ops.op(layer.forward))
    for training, gain in [(True, 2), (False, 5), (True, 2)]:
        layer.train(training)
        y = wrapped(x)
        assert (y[0], torch.autograd.grad(y.sum(), x)[0][0]) == (gain, 2 * gain)
    y = wrapped(x)
    layer.eval()
    with pytest.raises(te_ops.Error, match="changed since the forward pass"):
        y.sum().backward()


def test_a_module_is_an_ops_function():
    layer, x = Layer(), np.ones(2, "float32")
    op = te_ops.op(layer)
    assert op(x)[0] == 2
    layer.forward = lambda x: x * 5.0
    assert op(x)[0] == 5


def test_a_traced_graph_refuses_a_change_that_the_forward_pass_reads():
    from torch.fx.experimental.proxy_tensor import make_fx

    layer, x = Layer(), torch.ones(2)
    wrapped = wrap(te_ops.op(layer.forward))
    graph = make_fx(lambda x: wrapped(x), tracing_mode="fake")(x)
    assert graph(x)[0] == 2
    layer.eval()
    with pytest.raises(te_ops.Error, match="has changed since the graph was compiled"):
        graph(x)


def test_a_setting_of_pytorchs():
    op = te_ops.op(lambda x: x.astype(str(torch.get_default_dtype()).removeprefix("torch.")))
    assert op(np.ones(2)).dtype == "float32"
    torch.set_default_dtype(torch.float16)
    try:
        assert op(np.ones(2)).dtype == "float16"
    finally:
        torch.set_default_dtype(torch.float32)
