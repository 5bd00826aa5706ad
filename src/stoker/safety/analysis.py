"""What the rules look at, and what they can conclude."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from stoker.fetch.spec import FetchSpec
from stoker.inspect import graph
from stoker.inspect.graph import Node
from stoker.safety.key_use import KeyUse, key_use
from stoker.safety.usage import BY_KEY, STREAMING, CodeUsage, methods
from stoker.scheduling.start_policy import Hazard as Hazard
from stoker.system.lazy import lazy_property

_MAX_OF_A_CLASS = 4  # the parts of a ConcatDataset mostly behave alike


@dataclass(frozen=True)
class Repair:
    """Prepared in the training process, and run in each forked worker."""

    run: Callable[[], None]
    what: str = ""  # for the user, unless it is a mere precaution


Finding = Hazard | Repair


class AnalysedDataset(NamedTuple):
    """A dataset of the user's, perhaps inside wrappers, and what reading it touches."""

    node: Node
    trace: CodeUsage
    is_iterable: bool
    key_use: KeyUse

    @property
    def ignores_key(self) -> bool:
        return self.key_use is KeyUse.NONE


def roots(spec: FetchSpec) -> dict[str, Any]:
    return {
        "dataset": spec.dataset,
        "collate_fn": spec.collate_fn,
        "worker_init_fn": spec.worker_init_fn,
    }


class DatasetAnalysis:
    def __init__(self, spec: FetchSpec, *, loads_here: bool = False) -> None:
        """`loads_here`: this process does the loading, so its copies of a PerWorker count."""
        self.spec = spec
        self.nodes = graph.walk(roots(spec), with_copies=loads_here)

    def of_type(self, kinds: type | tuple[type, ...]) -> Iterator[Node]:
        return (node for node in self.nodes if graph.is_a(node.value, kinds))

    @lazy_property
    def datasets(self) -> list[AnalysedDataset]:
        """The datasets that the loader's own holds; not those that code merely names."""
        found = []
        counts = Counter[int]()
        for node in self.nodes:
            counts[id(type(node.value))] += node.held
            if node.held and counts[id(type(node.value))] <= _MAX_OF_A_CLASS:
                with graph.best_effort():
                    if any(methods(node.value, name) for name in (*BY_KEY, "__iter__")):
                        found.append(self._read(node))
        return found

    def _read(self, node: Node) -> AnalysedDataset:
        is_iterable = self.spec.is_iterable and bool(methods(node.value, "__iter__"))
        trace = CodeUsage.of_methods(node.value, node.path, *(STREAMING if is_iterable else BY_KEY))
        return AnalysedDataset(
            node, trace, is_iterable, KeyUse.SELECTS if is_iterable else key_use(node.value)
        )

    @lazy_property
    def init_trace(self) -> CodeUsage:
        trace = CodeUsage()
        with graph.best_effort():
            trace.follow_callable(self.spec.worker_init_fn, "worker_init_fn")
        return trace

    @lazy_property
    def traces(self) -> list[CodeUsage]:
        """All that a worker runs, as far as it can be followed."""
        collating = CodeUsage()
        with graph.best_effort():
            collating.follow_callable(self.spec.collate_fn, "collate_fn")
        return [*(dataset.trace for dataset in self.datasets), collating, self.init_trace]

    def methods_called_on(self, value: Any) -> set[str]:
        return {verb for trace in self.traces for verb in trace.methods_called_on(value)}

    def methods_called_on_items(self, container: Any) -> set[str]:
        return {verb for trace in self.traces for verb in trace.methods_called_on_items(container)}

    def code_names(self, *names: str) -> bool:
        """Whether the code that a worker runs mentions any of these variables or attributes."""
        return any(name in trace.names for trace in self.traces for name in names)
