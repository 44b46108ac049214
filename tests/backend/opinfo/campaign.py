"""PyTorch's OpInfo database through the back end. It can be stopped and taken up again.

    python -m tests.backend.opinfo.campaign 3 FOLDER             3 samples of each entry and dtype
    python -m tests.backend.opinfo.campaign 0 FOLDER             only print the tally
    python -m tests.backend.opinfo.campaign 9 FOLDER --only 'masked.*' sum --again
    python -m tests.backend.opinfo.campaign 3 FOLDER --failed    run the faults again

The samples run in another process, so that a crash is a fault like any other.
"""

import argparse
import fnmatch
import gc
import itertools
import json
import multiprocessing
import random
import signal
import time
import traceback
from pathlib import Path

from tests.backend.opinfo import tally

_SPAWN = multiprocessing.get_context("spawn")
_CASES_IN_A_BATCH = 1500
_SECONDS_FOR_A_CASE = 300
_MORE_TO_DO = 75


def read(log):
    """The last record of each entry, dtype and position."""
    lines = log.read_text().splitlines() if log.exists() else ()
    return {tuple(record["case"]): record for record in map(json.loads, lines)}


def write(log, **record):
    with log.open("a") as file:
        print(json.dumps(record), file=file)


def _cases(options, log, start):
    from tests.backend.opinfo import samples

    records = read(log)
    names = [n for n in samples.ENTRIES if any(fnmatch.fnmatchcase(n, p) for p in options.only)]
    if not names:
        raise SystemExit(f"no entry matches {' '.join(options.only)}")
    fused = {case[0] for case, record in records.items() if record.get("regions")}
    pairs = [(n, dtype) for dtype in options.dtypes for n in names if samples.supports(n, dtype)]
    if options.pick:
        pairs = random.Random(options.seed).sample(pairs, min(options.pick, len(pairs)))
    for position, (name, dtype) in itertools.product(range(options.samples), pairs):
        record = records.get(case := (name, dtype, position), {})
        if options.failed:
            is_due = record.get("faults") and record["time"] < start
        else:
            is_due = "time" not in record or (options.again and record["time"] < start)
        if is_due and (name in fused or not options.fused):
            yield case


def run_batch(options, log, start):
    """Log each case before it runs, and its outcome after."""
    from tests.backend.opinfo import trial

    cases = [*_cases(options, log, start)]
    gc.freeze()
    for case in cases[:_CASES_IN_A_BATCH]:
        write(log, case=case)
        signal.alarm(_SECONDS_FOR_A_CASE)
        before = time.process_time()
        try:
            record = trial.run(*case, options.seed, options.dynamic) or {}
        except Exception:
            record = {"faults": [traceback.format_exc(-3)]}
        seconds = round(time.process_time() - before, 2)
        write(log, case=case, time=time.time(), seconds=seconds, **record)
    raise SystemExit(_MORE_TO_DO if len(cases) > _CASES_IN_A_BATCH else 0)


def run(options, log):
    start = time.time()
    while options.samples:
        size = log.stat().st_size
        batch = _SPAWN.Process(target=run_batch, args=(options, log, start))
        batch.start()
        batch.join()
        if not batch.exitcode:
            return
        if log.stat().st_size == size:
            raise SystemExit("the batch could not start")
        if "time" not in (last := json.loads(log.read_text().splitlines()[-1])):
            fault = f"the process ended with {batch.exitcode}"
            write(log, case=last["case"], time=time.time(), faults=[fault])


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("samples", type=int, help="of each entry in each dtype")
    parser.add_argument("folder", type=Path, nargs="?", default=Path("build/opinfo"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtypes", nargs="+", choices=tally.DTYPES, default=tally.DTYPES)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN", help="of entries")
    parser.add_argument("--pick", type=int, metavar="N", help="only N pairs of entry and dtype")
    parser.add_argument("--fused", action="store_true", help="only entries that had a region")
    parser.add_argument("--failed", action="store_true", help="only samples that had a fault")
    parser.add_argument("--again", action="store_true", help="also samples that have run")
    parser.add_argument("--dynamic", action="store_true", help="with run-time extents")
    options = parser.parse_args()

    options.folder.mkdir(parents=True, exist_ok=True)
    log = options.folder / f"{'dynamic' if options.dynamic else 'fixed'}.{options.seed}.jsonl"
    log.touch()
    run(options, log)
    records = read(log)
    print(*tally.lines(records), sep="\n")
    raise SystemExit(any(record.get("faults") for record in records.values()))


if __name__ == "__main__":
    main()
