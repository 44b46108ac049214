"""A long run of random PyTorch programs.

python -m tests.backend.programs.campaign 1000 2000       the seeds from 1000 up to 2000
python -m tests.backend.programs.campaign 1234 --shrink   shrink the fault that has this seed
"""

import argparse
import faulthandler
import logging
import re
import sys
from collections import Counter
from dataclasses import replace

from tests.backend.programs.compare import fault_of
from tests.backend.programs.draw import draw
from tests.backend.programs.program import lines


def is_cached(seed):
    """Whether the program is also loaded from the graph cache."""
    return seed % 5 == 0


def shrink(program, cached):
    """A program that fails in the same way, and from which nothing more can be dropped."""

    def symptom(program):
        fault, tally = fault_of(program, cached)
        errors = re.findall(r"^[\w.]+(?:Error|Failed|Warning)\b:? ?\w*", fault or "", re.M)
        return next(iter(tally)), errors[-1:]

    wanted, tried = symptom(program), set()
    while True:
        for change, simpler in _simpler(program):
            if change not in tried and simpler != program:
                tried.add(change)
                if symptom(simpler) == wanted:
                    program = simpler
                    break
        else:
            return program


def _simpler(program):
    """Pairs of a change, which is tried only once, and its result."""
    for sizes in program.sizes:
        yield sizes, replace(program, sizes=(sizes,))
    for change in ({"dynamic": False}, {"use": "infer"}, {"as_large": False}):
        yield str(change), replace(program, **change)
    *body, last = lines(program.body)
    results = re.findall(r"[vx]\d+", last)

    def rewritten(body, results):
        ending = f"return {', '.join(results or ['x0'])},"
        return replace(program, body="\n".join([*body, ending]))

    for position, line in reversed([*enumerate(body)]):
        gone, kept = set(), body[:position]
        for later in body[position:]:  # Its readers go with it.
            if later is line or gone.intersection(re.findall(r"v\d+", later)):
                gone.update(re.findall(r"^(v\d+) =", later))
            else:
                kept.append(later)
        yield line, rewritten(kept, [name for name in results if name not in gone])
    for name in results:
        yield name, rewritten(body, [other for other in results if other != name])


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int, nargs="?")
    parser.add_argument("--shrink", action="store_true")
    options = parser.parse_args()
    faulthandler.enable()
    logging.disable(logging.CRITICAL)
    total = Counter()
    for seed in range(options.first, options.end or options.first + 1):
        print(seed, end=": ", file=sys.stderr, flush=True)  # In case the process dies.
        program = shrink(draw(seed), is_cached(seed)) if options.shrink else draw(seed)
        fault, tally = fault_of(program, is_cached(seed))
        total += tally
        print(next(iter(tally)), file=sys.stderr)
        if fault or options.shrink:
            print(f"seed {seed}: {program}\n{fault or ''}", flush=True)
    print(*(f"{name}: {count}" for name, count in total.items()), sep="\n")
    raise SystemExit(bool(total["faults"]))


if __name__ == "__main__":
    main()
