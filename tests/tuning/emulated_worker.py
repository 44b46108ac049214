"""Tuning's worker, on the emulated CUDA device."""

from types import SimpleNamespace

from te_ops._tuning import worker
from tests.cuda import gpus


def main(descriptor):
    gpus.emulate(SimpleNamespace(setattr=setattr, setitem=dict.__setitem__))
    worker.main(descriptor)
