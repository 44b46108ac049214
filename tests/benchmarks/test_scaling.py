from benchmarks import scaling
from te_ops._bench.roofline import Roofline
from te_ops._runtime.cpu import threads
from te_ops.ops._core.record import RECORDS, Record
from te_ops.ops._core.samples import Workload


def test_each_call_gets_its_own_size_and_threads(monkeypatch):
    monkeypatch.setenv("TE_OPS_NUM_THREADS", "2")
    relu, seen = RECORDS["relu"], set()

    class Watched:
        _definition, bind = relu.op._definition, relu.op.bind

        def __call__(self, x):
            seen.add((len(x), threads.count()))
            return relu.op(x)

    record, roofline = Record(Watched(), relu.reference, relu.make), Roofline(16 << 20)
    result = scaling.scale(record, Workload((2, 3, 5, 8)), (roofline, roofline), rounds=1)
    monkeypatch.undo()
    threads.refresh()
    assert seen == {(2, 2), (2, 1), (20, 2)}
    assert result["growth"] == result["large"]["seconds"] / result["base"]["seconds"]
