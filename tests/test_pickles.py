"""What an earlier release pickled loads and works. Private names may move, so none is used."""

import importlib
import pickle
import platform
import sys
from pathlib import Path

import numpy as np
import pytest

import te_ops
from te_ops import Spec, ops
from te_ops.lang import te

torch = pytest.importorskip("torch")

from torch.ao import quantization  # noqa: E402

from te_ops.torch import Momentum, accelerate, report, restore, wrap  # noqa: E402
from tests.fixtures.pickles.step import forward, step  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")
on_x86 = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the kernel is for x86-64"
)

PICKLES = Path(__file__).parent / "fixtures" / "pickles"
QAT = ["qat_linear", "qat_learnable", "qat_conv1d", "qat_conv2d", "qat_conv3d"]
MODELS = ["batch_norms", "modules", *QAT]
X = np.array([[3, -1, 4, 1], [-5, 9, 2, 6]], "float32")


def load(name):
    """The fixture, after a second round through today's pickle."""
    return again(pickle.loads((PICKLES / f"{name}.pkl").read_bytes()))


def load_model(name):
    return torch.load(PICKLES / f"{name}.pt", weights_only=False)


def again(value):
    return pickle.loads(pickle.dumps(value))


def result_type(name, inputs, attributes):
    """What today's op returns. On TE tensors it compiles nothing."""
    tensors = [
        x if x is None else te.placeholder(np.shape(x), np.asarray(x).dtype.name) for x in inputs
    ]
    return type(getattr(ops, name)(*tensors, **attributes))


def assert_next_step(name, saved):
    actual = step(saved["model"], saved["optimizer"], *saved["batch"])
    expected = load("next_steps")[name]
    expected = {key: torch.tensor(expected[key], dtype=actual[key].dtype) for key in expected}
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def own_names(thing):
    """The attributes of an object, and those of each object of te-ops' that they hold."""
    return {
        name: own_names(value) if is_ours(value) and hasattr(value, "__dict__") else None
        for name, value in vars(thing).items()
        if name != "memo"  # A cache that only the release had.
    }


def is_ours(thing):
    return type(thing).__module__.startswith("te_ops.")


def test_public_functions_and_classes_are_todays():
    for (module, name), value in load("names").items():
        assert value is getattr(importlib.import_module(module), name)


def test_catalogue_ops_are_todays():
    for name, op in load("catalogue").items():
        assert type(op) is te_ops.Op
        assert op.__wrapped__ is getattr(ops, name).__wrapped__
        assert repr(op) == repr(getattr(ops, name))


def test_bound_and_derived_ops_run():
    derived = load("derived")
    assert derived["bound"](X) == (X * X).sum() / 2
    np.testing.assert_array_equal(derived["grad"](X), [X])
    np.testing.assert_array_equal(derived["vjp"](X, -X, X), [np.minimum(X, 0)])


def test_a_wrapped_op_has_autograd():
    wrapped, x = load("wrapped"), torch.tensor(X, requires_grad=True)
    assert type(wrapped) is type(wrap(ops.relu))
    wrapped(x).backward()
    np.testing.assert_array_equal(x.grad, X)


def test_results_and_their_stand_ins_are_of_todays_types():
    stand_ins = pickle.loads((PICKLES / "stand_ins.pkl").read_bytes())
    for name, (inputs, attributes, result) in load("results").items():
        assert type(result) is type(stand_ins[name]) is result_type(name, inputs, attributes), name
        np.testing.assert_equal(again(stand_ins[name]), result)


@on_x86
@pytest.mark.parametrize("saved", [False, True])
def test_a_kernel_returns_todays_type(saved):
    kernel = te_ops.load(PICKLES / "kernel.teops") if saved else load("kernel")
    assert type(kernel) is te_ops.Kernel
    values, indices = result = kernel(X)
    assert type(result) is type(again(kernel)(X)) is type(ops.top_k(X, k=2))
    assert (values.tolist(), indices.tolist()) == ([[4, 3], [9, 6]], [[2, 0], [1, 3]])


def test_specs_equal_todays():
    assert load("specs") == [Spec((2, 3), "float16"), Spec((2, 3, 4), "int32", order=(0, 2, 1))]


def test_errors_keep_their_kind_and_message():
    for error, builtin, op, message in load("errors"):
        assert isinstance(error, te_ops.Error) and isinstance(error, builtin)
        assert (error.op, str(error)) == (op, message)


def test_a_tuning_report_keeps_its_figures():
    tuned = load("tuning")
    (kernel,) = tuned.kernels
    assert type(tuned) is te_ops.tune.__annotations__["return"]
    assert tuned.trials == kernel.trials == 2
    assert tuned.default_seconds == kernel.default_seconds > 0
    assert "relu" in str(tuned)
    assert vars(kernel) == vars(type(kernel)(**vars(kernel)))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_takes_the_step_that_the_release_took(name):
    saved = load_model(name)
    copied = again(saved)
    assert type(saved["optimizer"]) is Momentum
    assert report(saved["model"]) == saved["report"]
    assert_next_step(name, saved)
    assert_next_step(name, copied)


@pytest.mark.parametrize("name", ["batch_norms", *QAT])
def test_a_model_is_restored_whole_and_accelerated_again(name):
    saved, untouched = load_model(name), load_model(name)["model"]
    model = restore(saved["model"])
    assert not report(model).replaced
    assert b"te_ops" not in pickle.dumps(model)
    accelerate(model, skip_nonfinite=name == "batch_norms")
    # An attribute under its old name would go unnoticed where the class has a default for it.
    for new, old in zip(model.modules(), untouched.modules(), strict=True):
        assert type(new) is type(old)
        assert own_names(new) == own_names(old)
    assert_next_step(name, saved)


@pytest.mark.parametrize("name", QAT)
def test_a_model_converts_as_its_restored_twin_does(name):
    saved, twin = load_model(name), restore(load_model(name)["model"])
    mapping = quantization.get_default_static_quant_module_mappings()
    mapping[torch.ao.nn.qat.Conv1d] = torch.ao.nn.quantized.Conv1d
    mapping[torch.ao.nn.intrinsic.qat.ConvReLU1d] = torch.ao.nn.intrinsic.quantized.ConvReLU1d
    outputs = []
    for model in saved["model"], twin:
        # A model pickles only without its qconfigs, and `convert` passes over a layer with none.
        for module in model.modules():
            module.qconfig = quantization.get_default_qat_qconfig("x86")
        converted = quantization.convert(model.eval(), mapping)
        assert converted[1].__module__.startswith(("torch.ao.nn.quant", "torch.ao.nn.intrinsic"))
        outputs.append(forward(converted, saved["batch"][0]))
    torch.testing.assert_close(*outputs, rtol=0, atol=0)


def test_files_load_where_nothing_of_te_ops_is_imported(python):
    """Each in a fork of its own, so that none relies on what another has imported."""
    # The convolutions name no module that qat_linear does not.
    files = [*PICKLES.glob("*.pkl"), *(PICKLES / f"{name}.pt" for name in MODELS[:4])]
    code = """
        import os, pathlib, pickle, sys, torch

        for path in map(pathlib.Path, sys.argv[1:]):
            assert "te_ops" not in sys.modules
            if not os.fork():
                if path.suffix == ".pt":
                    torch.load(path, weights_only=False)
                else:
                    pickle.loads(path.read_bytes())
                if path.stem in ("kernel", "stand_ins"):
                    assert not {"te_ops.ops", "tvm"} & set(sys.modules)
                os._exit(0)
            assert os.wait()[1] == 0, path
    """
    python(code, *files)
