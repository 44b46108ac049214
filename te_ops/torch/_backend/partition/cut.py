"""The minimum cut of a small network."""

from collections import defaultdict
from collections.abc import Hashable, Iterable


def source_side(
    edges: Iterable[tuple[Hashable, Hashable, float]], source: Hashable, sink: Hashable
) -> set[Hashable]:
    """The vertices on the source's side of the cheapest cut, by Edmonds and Karp's method.

    Capacities are integers or infinite. Of equal cuts it is the one nearest to the source, which
    does not depend on the order of the edges.
    """
    room: dict[Hashable, dict[Hashable, float]] = defaultdict(dict)
    for tail, head, capacity in edges:
        room[tail][head] = room[tail].get(head, 0) + capacity
        room[head].setdefault(tail, 0)
    while True:
        parents, queue = {source: source}, [source]
        for tail in queue:
            for head, capacity in room[tail].items():
                if capacity and head not in parents:
                    parents[head] = tail
                    queue.append(head)
            if sink in parents:
                break
        else:
            return set(parents)
        path, head = [], sink
        while head != source:
            path.append((parents[head], head))
            head = parents[head]
        flow = min(room[tail][head] for tail, head in path)
        for tail, head in path:
            room[tail][head] -= flow
            room[head][tail] += flow
