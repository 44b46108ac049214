"""A long run of random programs, which can be stopped and taken up again.

    python -m tests.programs.campaign cpu 5000 FOLDER       until FOLDER has 5,000 programs
    python -m tests.programs.campaign cpu 0 FOLDER          only print the tally
    python -m tests.programs.campaign cpu --shrink SEED     shrink the fault that has this seed

Each batch is a process, so that a crash is a fault like any other. FOLDER gets a log of each.
"""

import argparse
import hashlib
import itertools
import json
import math
import multiprocessing
import re
import traceback
from collections import Counter
from pathlib import Path

_ROUNDS_IN_A_BATCH = 50
_SPAWN = multiprocessing.get_context("spawn")
_PATHS = {
    "several tasks": r"\b([2-9]|\d\d+) (task|block)\(s\),",
    "in cache or in one launch": r"in cache|in one launch",
    "split reduction": r"split \d+ ways",
    "non-temporal stores": r"non-temporal stores",
    "several passes": r"pass 2",
}


def _trial(kind):
    """Only the processes that run programs load the compiler."""
    from tests.programs.trials import TRIALS

    if kind not in TRIALS:
        raise SystemExit(f"the kinds are {', '.join(TRIALS)}")
    return TRIALS[kind]


def run_batch(kind, first_seed, log, seen, wanted):
    """Log each program before it runs, and its outcome after, until `wanted` new ones have run."""
    from hypothesis.errors import HypothesisException

    trial, enough = _trial(kind), len(seen) + wanted

    def check(program, device):
        digest = hashlib.sha256(repr(program).encode()).hexdigest()[:16]
        if digest in seen:
            return
        seen.add(digest)
        write(case=f"{trial.check.__name__}({program}, {device})", digest=digest, seed=seed)
        try:
            explanation, expected, tally = trial.check(program, device)
        except HypothesisException:
            seen.remove(digest)
            write(rejected=True)
            raise
        except Exception:
            write(fault=traceback.format_exc(-3))
            return
        counts = {name: int(bool(re.search(path, explanation))) for name, path in _PATHS.items()}
        counts["elements"] = sum(e.low.size for e in expected)
        counts["elements held to the bit"] = sum(int((~e.loose).sum()) for e in expected)
        counts["elements left free"] = sum(int(e.unknown.sum()) for e in expected)
        write(counts={**counts, **tally})

    def write(**record):
        with log.open("a") as file:
            print(json.dumps(record), file=file)

    for seed in range(first_seed, first_seed + _ROUNDS_IN_A_BATCH):
        if len(seen) < enough:
            trial.run(seed, check=check, shrink=False)


def read_cases(folder, kind):
    cases = []
    for log in sorted(folder.glob(f"{kind}.*.jsonl")):
        for record in map(json.loads, log.read_text().splitlines()):
            if "case" in record:
                cases.append({})
            cases[-1].update(record)
    # Batches that run side by side may draw the same program, each for its own configuration.
    ran = [case for case in cases if "counts" in case or "fault" in case]
    return list({(case["digest"], case.get("fault")): case for case in ran}.values())


def run(kind, total, folder, first_seed, jobs=1):
    folder.mkdir(parents=True, exist_ok=True)
    seeds = itertools.count(first_seed, _ROUNDS_IN_A_BATCH)
    logs = ((seed, log) for seed in seeds if not (log := folder / f"{kind}.{seed}.jsonl").exists())
    while len(cases := read_cases(folder, kind)) < total:
        batches, seen = {}, {case["digest"] for case in cases}
        for seed, log in itertools.islice(logs, jobs):
            log.touch()
            arguments = kind, seed, log, seen, math.ceil((total - len(cases)) / jobs)
            batches[log] = _SPAWN.Process(target=run_batch, args=arguments)
            batches[log].start()
        for log, batch in batches.items():
            batch.join()
            if batch.exitcode:
                if not log.stat().st_size:
                    raise SystemExit("the batch could not start")
                with log.open("a") as file:
                    fault = f"the process ended with {batch.exitcode}"
                    print(json.dumps({"fault": fault}), file=file)
    return cases


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("kind", help="a name in trials.TRIALS")
    parser.add_argument("total", type=int, nargs="?", default=0)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("build/programs"))
    parser.add_argument("--seed", type=int, default=1000, help="of the first batch")
    parser.add_argument("--jobs", type=int, default=1, help="batches at a time")
    parser.add_argument("--shrink", type=int, metavar="SEED")
    options = parser.parse_args()
    if options.shrink is not None:
        return _trial(options.kind).run(options.shrink)

    cases = run(options.kind, options.total, options.folder, options.seed, options.jobs)
    faults = [case for case in cases if "fault" in case]
    for case in faults:
        print(f"seed {case['seed']}: {case['case']}\n{case['fault']}")
    print(f"{options.kind}: {len(cases)} different programs, {len(faults)} faults")
    for name, count in sum((Counter(case.get("counts")) for case in cases), Counter()).items():
        print(f"  {name}: {count}")
    raise SystemExit(bool(faults))


if __name__ == "__main__":
    main()
