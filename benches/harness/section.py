"""What every section of the benchmark is given, and what it gives back."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from benches.harness.timing import Effort

Row: TypeAlias = dict[str, Any]  # one line of a table, as the results file holds it


class Settings(NamedTuple):
    backend: str
    effort: Effort
    with_peers: bool
    filters: Sequence[str]

    def selects(self, name: str) -> bool:
        return not self.filters or any(
            part.lower() in name.lower() for part in self.filters
        )


Section: TypeAlias = Callable[[Settings], Iterator[Row]]
