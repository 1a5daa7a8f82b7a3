"""Grouping the findings that show one physical defect."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import combinations

from codebrim_tools.survey.records import MergeDecision


def group_findings(
    numbers: Collection[int], decisions: Iterable[MergeDecision], proposals: Iterable[Collection[int]] = ()
) -> dict[int, frozenset[int]]:
    """The group of each of `numbers`. A proposal never joins two findings that an inspector has separated."""
    groups = {number: frozenset([number]) for number in numbers}
    pairs, separated = [], defaultdict(set)
    for decision in decisions:
        first, second = decision.numbers
        if decision.is_same_defect:
            pairs.append((first, second))
        else:
            separated[first].add(second)
            separated[second].add(first)
    pairs += [pair for proposal in proposals for pair in combinations(sorted(proposal), 2)]
    for first, second in pairs:
        if first in groups and second in groups and second not in groups[first]:
            group = groups[first] | groups[second]
            if all(separated[number].isdisjoint(group) for number in group):
                groups.update(dict.fromkeys(group, group))
    return groups
