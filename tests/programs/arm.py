"""Builds an op for an AArch64 CPU in a drawn way, and runs it under emulation."""

from dataclasses import dataclass

from tests.arm import emulator
from tests.programs.cpu import Cpu, cpus


@dataclass(frozen=True)
class Arm(Cpu):
    def check(self, op, arrays, expected):
        with emulator.running_on(self.target["mcpu"]):
            return super().check(op, arrays, expected)


def arms():
    drawn = cpus([*map(emulator.target, emulator.CPUS)])
    return drawn.map(lambda cpu: Arm(cpu.target, cpu.choices, cpu.groups, toy=cpu.toy))
