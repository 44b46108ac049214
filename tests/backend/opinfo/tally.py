"""What a campaign's records add up to."""

from collections import Counter, defaultdict

DTYPES = ("float32", "bfloat16", "int64", "bool")
CLASSES = WHOLE, PART, LEFT, VIEWS, UNTRACED = (
    "wholly fused",
    "partly fused",
    "left to PyTorch",
    "only views or constants",
    "not traceable by Dynamo",
)


def classify(records):
    """The class of an entry in one dtype, by its samples' forward and backward graphs."""
    if not (records := _telling(records)):
        return UNTRACED
    is_left = any(record["left"] for record in records)
    if any(record["regions"] for record in records):
        return PART if is_left else WHOLE
    return LEFT if is_left else VIEWS


def _telling(records):
    """Tensors without elements are always left to PyTorch, so they count only if all are so."""
    traced = [record for record in records if record["is_traced"]]
    return [record for record in traced if not record["is_empty"]] or traced


def lines(records):
    ran = {case: record for case, record in records.items() if "call" in record}
    pairs = defaultdict(list)
    for (name, dtype, _), record in ran.items():
        pairs[name, dtype].append(record)

    yield "Ops left to PyTorch:"
    reasons = defaultdict(set)
    for found in pairs.values():
        for op, why in (entry for record in _telling(found) for entry in record["left"]):
            reasons[why].add(op.removeprefix("aten.").partition(".")[0])
    yield from (f"  {why}: {' '.join(sorted(ops))}" for why, ops in sorted(reasons.items()))
    for title, holds in {
        "Not traceable as one graph": lambda record: not record["is_traced"],
        "Random or uninitialised, so values are not compared": lambda r: not r["has_values"],
        "Unlike eager, as with aot_eager or PyTorch's fake tensors": lambda r: r[
            "pytorch's faults"
        ],
    }.items():
        yield f"{title}: {' '.join(sorted({case[0] for case, r in ran.items() if holds(r)}))}"

    faulty = {case: record for case, record in records.items() if record.get("faults")}
    for (name, dtype, position), record in faulty.items():
        yield f"FAULT {name} {dtype} {position}: {record.get('call', '')}"
        yield from (f"    {fault}" for fault in record["faults"])

    counts = Counter((classify(found), dtype) for (_, dtype), found in pairs.items())
    yield " " * 24 + "".join(f"{dtype:>10}" for dtype in DTYPES)
    for kind in CLASSES:
        yield f"{kind:24}" + "".join(f"{counts[kind, dtype]:10}" for dtype in DTYPES)
    entries, invalid = {name for name, _ in pairs}, sum("invalid" in r for r in records.values())
    yield f"{len(entries)} entries, {len(pairs)} with their dtypes, {len(ran)} samples"
    yield f"{invalid} more samples that eager refuses, {len(faulty)} faults"
