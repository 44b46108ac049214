"""The time and the trials that are left, and the bar that shows them."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn


class Budget:
    """Seconds and trials, either of which may be infinite. A part's trials count in the whole."""

    def __init__(self, seconds: float, trials: float, whole: "Budget | None" = None) -> None:
        self._start, self._seconds, self._trials = time.monotonic(), seconds, trials
        self._whole = whole
        self.spent = 0

    @property
    def seconds(self) -> float:
        return self._start + self._seconds - time.monotonic()

    @property
    def trials(self) -> float:
        return self._trials - self.spent

    @property
    def is_over(self) -> bool:
        return self.seconds <= 0 or self.trials <= 0

    @property
    def is_untouched(self) -> bool:
        """Whether the whole run has yet to make a trial."""
        return self._whole.is_untouched if self._whole else not self.spent

    @property
    def share_used(self) -> float:
        return min(
            1, max((time.monotonic() - self._start) / self._seconds, self.spent / self._trials)
        )

    def part(self, share: float, *, least_seconds: float = 0, least_trials: int = 0) -> "Budget":
        """A share of what is left, but no less than the least."""

        def cut(left: float, least: float) -> float:
            return min(left, max(least, left * share))

        trials = cut(self.trials, least_trials)
        whole_trials = math.ceil(trials) if trials < math.inf else trials
        return Budget(cut(self.seconds, least_seconds), whole_trials, self)

    def spend_trial(self) -> None:
        self.spent += 1
        if self._whole:
            self._whole.spend_trial()


class Bar:
    """The progress bar, on standard error if that is a terminal."""

    def __init__(self, progress: Progress, budget: Budget) -> None:
        self._progress, self._budget = progress, budget
        self._task = progress.add_task("starting", total=1, note="")

    def start(self, kernel: str) -> None:
        self._progress.update(self._task, description=kernel)
        self.show("")

    def show(self, note: str) -> None:
        note = ", ".join(filter(None, [f"{self._budget.spent} trials", note]))
        self._progress.update(
            self._task, completed=self._budget.share_used, note=note, refresh=True
        )


@contextmanager
def showing(budget: Budget, *, shown: bool) -> Iterator[Bar]:
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    # A thread that redraws it would disturb the timings.
    with Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not (shown and (console.is_terminal or console.is_jupyter)),
    ) as progress:
        yield Bar(progress, budget)
