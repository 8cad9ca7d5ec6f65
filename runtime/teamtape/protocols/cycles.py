from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter


def cycle_in(predecessors: Mapping[str, Sequence[str]]) -> str | None:
    """One cycle, written out for an error message, if there is any."""
    try:
        TopologicalSorter(predecessors).prepare()
    except CycleError as error:
        return " > ".join(error.args[1])
    return None
