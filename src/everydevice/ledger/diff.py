"""A unified diff that stays fast on a large ledger.

difflib searches all the remaining lines again for each change, which takes minutes for 100,000 tests. So
lines that occur once on each side are matched first, as in git's patience diff, and difflib gets the rest.
"""

from bisect import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import Match, SequenceMatcher

_CONTEXT = 3


def unified_diff(old: Sequence[str], new: Sequence[str], name: str) -> str:
    lines = []
    for hunk in _Patience(old, new).get_grouped_opcodes(_CONTEXT):
        first, last = hunk[0], hunk[-1]
        lines.append(f"@@ -{_span(first[1], last[2])} +{_span(first[3], last[4])} @@")
        for tag, old_start, old_end, new_start, new_end in hunk:
            if tag == "equal":
                lines += (f" {line}" for line in old[old_start:old_end])
            else:
                lines += (f"-{line}" for line in old[old_start:old_end])
                lines += (f"+{line}" for line in new[new_start:new_end])
    return "\n".join((f"--- {name}", f"+++ {name}", *lines)) if lines else ""


def _span(start: int, end: int) -> str:
    return f"{start + 1 if end > start else start},{end - start}"


class _Patience(SequenceMatcher[str]):
    def __init__(self, old: Sequence[str], new: Sequence[str]) -> None:
        super().__init__()
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[Match]:
        blocks: list[Match] = []
        for a, b, size in _matches(self._old, self._new, 0, 0):
            if blocks and (last := blocks[-1]).a + last.size == a and last.b + last.size == b:
                blocks[-1] = last._replace(size=last.size + size)
            else:
                blocks.append(Match(a, b, size))
        return [*blocks, Match(len(self._old), len(self._new), 0)]


def _matches(old: Sequence[str], new: Sequence[str], old_offset: int, new_offset: int) -> Iterator[Match]:
    if not old or not new:
        return
    if old == new:
        yield Match(old_offset, new_offset, len(old))
    elif anchors := _anchors(old, new):
        a = b = 0
        for next_a, next_b in anchors:
            yield from _matches(old[a:next_a], new[b:next_b], old_offset + a, new_offset + b)
            yield Match(old_offset + next_a, new_offset + next_b, 1)
            a, b = next_a + 1, next_b + 1
        yield from _matches(old[a:], new[b:], old_offset + a, new_offset + b)
    else:
        for a, b, size in SequenceMatcher(None, old, new).get_matching_blocks()[:-1]:
            yield Match(old_offset + a, new_offset + b, size)


def _anchors(old: Sequence[str], new: Sequence[str]) -> list[tuple[int, int]]:
    """The places of the most lines that each side has once, in the same order."""
    in_old, in_new = Counter(old), Counter(new)
    old_places = {line: place for place, line in enumerate(old) if in_old[line] == 1 == in_new[line]}
    ends: list[tuple[int, int]] = []  # of the best chain of each length
    previous = {}
    for new_place, line in enumerate(new):
        if line in old_places:
            pair = old_places[line], new_place
            length = bisect(ends, pair)
            previous[pair] = ends[length - 1] if length else None
            ends[length : length + 1] = [pair]
    chain = ends[-1:]
    while chain and (before := previous[chain[-1]]):
        chain.append(before)
    return chain[::-1]
