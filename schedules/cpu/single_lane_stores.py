"""Works around an LLVM bug: turns each masked store of a single lane into a scalar store.

On AVX-512, LLVM 22.1.0 folds a narrowing into the masked store that follows it. If one lane is
live it then stores that lane at its old width, over the neighbours (llvm/llvm-project#179489).

Such stores come from our tails, and also from LLVM's own vectoriser once it has unrolled a loop.
So this works on the optimised IR, where all of them show.
"""

import re

_MASKED_STORE = re.compile(
    r"^ +(?:tail )?call void @llvm\.masked\.store\.\S+\("
    r"(?P<vector><\d+ x (?P<element>\w+)> .+), ptr [^%]*(?P<address>%.+), "
    r"<\d+ x i1> <(?P<mask>[^>]+)>\).*",
    re.MULTILINE,
)


def as_scalar_stores(source: str) -> str:
    return _MASKED_STORE.sub(_rewritten, source)


def _rewritten(store: re.Match[str]) -> str:
    live = [lane for lane, flag in enumerate(store["mask"].split(", ")) if flag == "i1 true"]
    if len(live) != 1:
        return store[0]
    name, element = f"%lone.{store.start()}", store["element"]
    return (
        f"  {name} = extractelement {store['vector']}, i64 {live[0]}\n"
        f"  {name}.at = getelementptr {element}, ptr {store['address']}, i64 {live[0]}\n"
        f"  store {element} {name}, ptr {name}.at, align 1"
    )
