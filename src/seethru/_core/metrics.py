"""The interface of typed metrics, from which a result's `facts` are derived."""

from collections.abc import Iterable
from typing import Any, Protocol


class Metrics(Protocol):
    """A frozen dataclass of the values that one stage measured or assumed."""

    def to_facts(self) -> dict[str, Any]:
        """Return the values as JSON values, under the keys that they have in `facts` and `report.json`."""
        ...


def merge_facts(metrics: Iterable[Metrics]) -> dict[str, Any]:
    """Return the facts of all `metrics` in one dictionary. Where two have the same key, the later one wins."""
    return {key: value for entry in metrics for key, value in entry.to_facts().items()}
