from pathlib import Path

import pytest

from benchmarks import layers
from benchmarks.layer_peers import EagerLayers, JaxLayers, RecomputingJaxLayers
from te_ops._bench import measure
from te_ops._cli import lookup

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", layers.LAYERS)
def test_the_example_and_its_peers_agree_with_the_reference(name):
    pytest.importorskip("torch")
    kinds = EagerLayers, JaxLayers, RecomputingJaxLayers
    rivals = [kind() for kind in kinds if kind.installed()]
    cases = list(layers.cases(*lookup.find(f"{EXAMPLES / name}.py:{name}"), [(64, 1024)]))
    cases = [case for case in cases if case.workload.dtype == "float16"]
    assert [case.name for case in cases] == [name, f"vjp({name})"]
    for case in cases:
        contenders = measure._check_all(case, rivals, check=True)[0]["contenders"]
        assert "eager" in contenders
        assert {entry["status"] for entry in contenders.values()} == {"ok"}, contenders
