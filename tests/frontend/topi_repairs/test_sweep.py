"""A seeded sample of the sweep, and that its tables leave nothing out."""

import inspect
import random

import numpy as np
import pytest
from tvm import topi

from tests.frontend.topi_repairs import sweep
from tests.frontend.topi_repairs.cases import CASES, mismatch

#: They take or give scalar expressions, or are steps of a function that has a row.
PARTS = {
    *("ceil_log2", "binary_search", "nn.softmax_common", "nn.bitpack", "nn.binarize_pack"),
    *("nn.get_padded_shape", "nn.winograd_transform_matrices"),
    *(f"nn.conv{d}d_transpose_{layout}_preprocess" for d, layout in ((2, "nchw"), (3, "ncdhw"))),
    *(f"nn.declaration_conv{d}d_transpose_impl" for d in (2, 3)),
    *(f"image.get_{d}d_{what}" for d in (1, 2, 3) for what in ("indices", "pixel")),
    *("image.get_inx", "image.get_closest_index", "image.can_convert_multiply_to_intdiv"),
    *("vision.roi_align_nchw", "vision.roi_align_nhwc", "vision.roi_pool_nchw"),
    *("vision.collect_selected_indices", "vision.collect_selected_indices_and_scores"),
    *("vision.binary_search", "vision.run_all_class_nms"),
}


@pytest.mark.filterwarnings("ignore:Tag .* was not used")
def test_a_sample_is_right_or_refused_by_name():
    chosen = random.Random(0).sample(sweep.trials(), 30)
    verdicts = [(case.name, *rest) for case, *rest in sweep.run(chosen)]
    assert len(verdicts) == len(chosen)
    assert [verdict for verdict in verdicts if verdict[2] == "wrong"] == []


def test_every_function_has_a_row():
    def defined_in(package, prefix):
        home = f"tvm.topi.{prefix}"
        return {
            prefix + name
            for name, value in vars(package).items()
            if inspect.isfunction(value) and value.__module__.startswith(home)
            if not name.startswith("_") and not value.__module__.endswith(".utils")
        }

    offered = defined_in(topi, "")
    for package in ("nn", "image", "vision"):
        offered |= defined_in(getattr(topi, package), f"{package}.")
    assert offered - PARTS - {case.function for case in CASES} == set()


def test_a_16_bit_result_gets_one_rounding_and_no_more():
    exact = np.array([1.0003, np.nan])
    assert not mismatch(np.array([1, np.nan], "float16"), exact, "largest")
    assert mismatch(np.array([1.001, np.nan], "float16"), exact, "largest")
    assert mismatch(np.array([1, 0], "float16"), exact, "largest")
