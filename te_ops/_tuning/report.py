"""What a run of tuning found."""

import io
import re
from dataclasses import dataclass, field

from rich.console import Console
from rich.table import Table
from rich.text import Text

NOT_REACHED = "not reached"


@dataclass(frozen=True)
class KernelReport:
    #: The kernel's signature, and the device that its records are kept under.
    kernel: str
    device: str
    #: The candidates of this run, dropped ones included, and those that earlier runs had tried.
    trials: int = 0
    resumed: int = 0
    #: Of one call. None if the budget ran out before its turn, or no inputs suited it.
    default_seconds: float | None = None
    best_seconds: float | None = None
    #: What the kernel now uses: "default", or the changes from that.
    configuration: str = "default"
    #: Each dropped candidate, and why.
    failures: tuple[str, ...] = ()
    #: Whether other processes took CPUs from the timings.
    was_busy: bool = False
    #: The values of its run-time extents in the timings, as text.
    _extents: str = field(default="", repr=False)
    #: Among several kernels: how often it was called, and its share of the time that all took.
    _calls: int = field(default=1, repr=False)
    _share: float = field(default=1.0, repr=False)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"_extents": "", "_calls": 1, "_share": 1.0, **state})  # Older pickles.


@dataclass(frozen=True)
class Report:
    """The figures are sums over the kernels. Printed, it is a table of default against tuned."""

    kernels: tuple[KernelReport, ...]

    @property
    def trials(self) -> int:
        return sum(kernel.trials for kernel in self.kernels)

    @property
    def resumed(self) -> int:
        return sum(kernel.resumed for kernel in self.kernels)

    @property
    def default_seconds(self) -> float:
        return sum(kernel.default_seconds or 0 for kernel in self.kernels)

    @property
    def best_seconds(self) -> float:
        return sum(kernel.best_seconds or 0 for kernel in self.kernels)

    @property
    def failures(self) -> tuple[str, ...]:
        return tuple(failure for kernel in self.kernels for failure in kernel.failures)

    def __str__(self) -> str:
        table = Table(box=None, pad_edge=False)
        table.add_column("kernel", overflow="fold", max_width=52)
        several = len(self.kernels) > 1
        for title in ("calls", "share") * several + ("trials", "default", "tuned", "speedup"):
            table.add_column(title, justify="right", no_wrap=True)
        table.add_column("configuration")
        for one in self.kernels:
            use = (f"{one._calls:,}", f"{one._share:.1%}") * several
            figures = str(one.trials), *_figures(one.default_seconds, one.best_seconds)
            table.add_row(Text(_brief(one.kernel)), *use, *figures, one.configuration)
        if several:
            default = sum(k._calls * (k.default_seconds or 0) for k in self.kernels)
            best = sum(k._calls * (k.best_seconds or 0) for k in self.kernels)
            table.add_row("all calls", "", "", str(self.trials), *_figures(default, best))
        text = io.StringIO()
        Console(file=text, width=145, color_system=None, force_jupyter=False).print(table)
        return "\n".join([*map(str.rstrip, text.getvalue().splitlines()), *self._notes()])

    def _notes(self) -> list[str]:
        notes = [f"Device: {name}" for name in dict.fromkeys(k.device for k in self.kernels)]
        notes += [
            f"{_brief(k.kernel)} was timed at {k._extents}." for k in self.kernels if k._extents
        ]
        if self.resumed:
            notes.append(f"Resumed after {self.resumed} earlier trial(s).")
        if any(kernel.was_busy for kernel in self.kernels):
            notes.append("The machine was busy: a quiet one may have other winners.")
        if waiting := sum(kernel.configuration == NOT_REACHED for kernel in self.kernels):
            notes.append(f"The budget did not reach {waiting} kernel(s): run it again to go on.")
        return notes + [f"Dropped {failure}" for failure in self.failures]


def _brief(signature: str) -> str:
    """The op's name and its first input."""
    head, *rest = re.split(r", (?=[\w\[\]]+[:=])", signature.rpartition(" -> ")[0], maxsplit=1)
    return f"{head}, ...)" if rest else head


def _figures(default: float | None, best: float | None) -> tuple[str, str, str]:
    if not (default and best):
        return "-", "-", "-"
    return f"{default * 1e6:,.1f} us", f"{best * 1e6:,.1f} us", f"{default / best:.2f}x"
