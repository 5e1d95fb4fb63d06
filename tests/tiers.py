"""Which cases run: the quick tier or the full one, whole or in parts."""

import argparse
import collections
from hashlib import sha1

from hypothesis import settings


def part(text):
    """The number of a part and the number of parts, from text such as 2/8."""
    number, _, count = text.partition("/")
    if not (number.isdigit() and count.isdigit() and 1 <= int(number) <= int(count)):
        raise argparse.ArgumentTypeError(f"expected a part such as 2/8, but got {text!r}")
    return int(number), int(count)


def examples(quick, full):
    """Hypothesis's settings, with the number of examples for this tier."""
    return settings(max_examples=full if settings.get_current_profile_name() == "full" else quick)


def is_in_part(item, number, count):
    """It goes by a hash, as every nth case would always miss the same parameter."""
    return int(sha1(item.nodeid.encode()).hexdigest(), 16) % count == number - 1


def quick(items):
    """Without the cases marked ``full``, and with a test's lists of parameters taking turns.

    Each entry of each list runs, but not with every entry of the others. Under ``one_in(n)``, every
    nth of those cases does.
    """
    by_test = collections.defaultdict(list)
    for item in items:
        if not item.get_closest_marker("full"):
            by_test[item.nodeid.partition("[")[0]].append(item)
    chosen = {item for cases in by_test.values() for item in _sampled(_covering(cases))}
    return [item for item in items if item in chosen]


def _sampled(cases):
    marker = cases[0].get_closest_marker("one_in")
    return cases[:: marker.args[0]] if marker else cases


def _covering(cases):
    entries = {case: _entries(case) for case in cases}
    if len(entries[cases[0]]) < 2:
        return cases
    uses, chosen = collections.Counter(), []
    while True:
        unseen = [case for case in cases if not all(uses[entry] for entry in entries[case])]
        if not unseen:
            return chosen
        # The most new entries come first, and then those that have had the fewest turns.
        counts = {case: [uses[entry] for entry in entries[case]] for case in unseen}
        chosen.append(min(unseen, key=lambda case: (-counts[case].count(0), sum(counts[case]))))
        uses.update(entries[chosen[-1]])


def _entries(item):
    """For each ``parametrize`` of its test, and each fixture with parameters, what it takes."""
    values = dict(item.callspec.params) if hasattr(item, "callspec") else {}
    lists = [marker.args[0] for marker in item.iter_markers("parametrize")]
    lists = [
        names.replace(" ", "").split(",") if isinstance(names, str) else names for names in lists
    ]
    lists += [[name] for name in values if not any(name in names for names in lists)]
    return [tuple((name, id(values[name])) for name in names) for names in lists]
