import difflib
import random
import re

import pytest

from everydevice.ledger.diff import unified_diff


def patched(old, diff):
    new, place = [], 0
    for line in diff.split("\n")[2:]:
        if hunk := re.match(r"@@ -(\d+),(\d+) ", line):
            start = int(hunk[1]) - (hunk[2] != "0")
            new += old[place:start]
            place = start
            continue
        if line[0] in " -":
            assert old[place] == line[1:]
            place += 1
        if line[0] in " +":
            new.append(line[1:])
    return new + old[place:]


def test_the_diff_turns_the_old_lines_into_the_new():
    rng = random.Random(0)
    for _ in range(500):
        words = [str(number) for number in range(rng.choice([3, 30, 300]))]
        old = rng.choices(words, k=rng.randrange(40))
        new = list(old)
        for _ in range(rng.randrange(5)):
            at = rng.randrange(40)
            new[at : at + rng.randrange(4)] = rng.choices(words, k=rng.randrange(4))
        assert patched(old, unified_diff(old, new, "name")) == new


@pytest.mark.parametrize("change", [lambda old: old[::2], lambda old: [*old[:9], *old[10:], old[9]]])
def test_it_is_as_short_as_difflib_s(change):
    old = [str(number) for number in range(100)]
    theirs = difflib.unified_diff(old, change(old), "name", "name", lineterm="")
    assert unified_diff(old, change(old), "name") == "\n".join(theirs)


def test_many_changes_to_a_large_file():
    old = [str(number) for number in range(100_000)]  # difflib takes minutes
    assert unified_diff(old, old[::2], "name").count("\n-") == 50_000
