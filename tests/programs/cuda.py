"""Builds an op for CUDA in a drawn configuration, and runs it on the emulated device.

The emulator finds stray, misaligned and uninitialised accesses and races by itself.
"""

from dataclasses import asdict, dataclass, field

from hypothesis import strategies as st

from te_ops.schedules.cuda.config import DEFAULT, OPTIONS, Config
from tests.programs.program import assert_within
from tests.programs.strategies import configurations
from tests.schedules.cuda.harness import SMALL, Built


@dataclass(frozen=True)
class Cuda:
    #: The fields of the configuration that are not left at their defaults.
    choices: dict = field(default_factory=dict)
    #: Further changes for each fused group in turn, as tuning makes them.
    groups: list = field(default_factory=list)

    def build(self, op, inputs):
        """An input is an array or a Spec."""
        return Built(op, *inputs, config=Config(**self.choices), groups=self.groups)

    def check(self, op, arrays, expected):
        """Returns the kernel's explanation."""
        built = self.build(op, arrays)
        assert "fallback" not in built.explanation
        self.hold(built, arrays, expected, {})
        return built.explanation

    def hold(self, built, arrays, expected, extents):
        assert_within(built(*arrays, **extents), expected, built.explanation)
        for pair in sorted(built.code.in_place)[:2]:
            story = f"{pair} in place\n{built.explanation}"
            assert_within(built(*arrays, overwriting=dict([pair]), **extents), expected, story)


@st.composite
def gpus(draw):
    chosen, groups = draw(configurations(OPTIONS))
    if draw(st.booleans()):
        # On a toy GPU, small arrays take the paths of large ones.
        chosen = chosen | {
            name: v for name, v in asdict(SMALL).items() if v != getattr(DEFAULT, name)
        }
    return Cuda(chosen, groups)
