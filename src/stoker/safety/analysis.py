"""What the rules look at, and what they can conclude."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from stoker.errors import log
from stoker.fetch.seeding import Seeder
from stoker.fetch.spec import FetchSpec
from stoker.inspect import discovery, graph
from stoker.inspect.graph import Node
from stoker.safety import bytecode
from stoker.safety.usage import BY_KEY, STREAMING, CodeUsage, KeyUse, key_use, methods
from stoker.scheduling.start_policy import Hazard as Hazard
from stoker.system.lazy import lazy_property


@dataclass(frozen=True)
class Repair:
    """A function that is prepared in the training process, and run in each forked worker."""

    run: Callable[[], None]
    what: str = ""  # for the user, unless it is a mere precaution


class WatchedFile(NamedTuple):
    """An inherited file whose offset a worker checks, as its use could not be told beforehand."""

    descriptor: int
    inode: int
    offset: int
    is_at_end: bool
    is_shared: bool  # or else each worker has an offset of its own
    name: str


Finding = Hazard | Repair | WatchedFile


class AnalysedDataset(NamedTuple):
    """A dataset of the user's, perhaps inside wrappers, and what reading it touches."""

    node: Node
    usage: CodeUsage
    is_iterable: bool
    key_use: KeyUse

    @property
    def ignores_key(self) -> bool:
        return self.key_use is KeyUse.NONE

    @property
    def class_name(self) -> str:
        return type(self.node.value).__name__


class DatasetAnalysis:
    """The objects that a dataset can reach, and what its code is read to do with them.

    With audit=False no code is read, and there are only the objects.
    """

    def __init__(self, spec: FetchSpec, *, loads_here: bool = False) -> None:
        """`loads_here`: this process does the loading, so its copies of a PerWorker count."""
        self.spec = spec
        self.failure = ""
        """Why the code could not be read, if it could not."""
        self._reads_code = spec.audit and self._attempt(_check_bytecode)
        may_have_changed = loads_here and spec.worker_init_fn is not None and self.init_sets_up
        self.nodes = discovery.walk(spec, loads_here=loads_here, whole=may_have_changed)

    def _attempt(self, read: Callable[..., object], *arguments: Any) -> bool:
        try:
            read(*arguments)
        except Exception as error:
            log.debug("The dataset's code could not be read.", exc_info=True)
            self.failure = f"{type(error).__name__}: {error}"
            return False
        return True

    @property
    def is_read(self) -> bool:
        """Whether what the code was not seen to do counts for anything."""
        return bool(self.datasets) and not self.failure

    def of_type(self, kinds: type | tuple[type, ...]) -> Iterator[Node]:
        return (node for node in self.nodes if graph.is_a(node.value, kinds))

    @lazy_property
    def datasets(self) -> list[AnalysedDataset]:
        """The datasets that the loader's own holds; not those that code merely names."""
        found: list[AnalysedDataset] = []
        counts = Counter[int]()
        for node in self.nodes if self._reads_code else ():
            kind = type(node.value)
            counts[id(kind)] += node.held
            if node.held and counts[id(kind)] <= graph.MAX_OF_A_CLASS:
                # Installed packages have many other things with items: arrays, tables, graphs.
                may_be_one = issubclass(kind, Dataset) or not graph.is_installed(kind)
                if node.parent is None or may_be_one:
                    self._attempt(self._read, node, found)
        return found

    def _read(self, node: Node, found: list[AnalysedDataset]) -> None:
        if not any(methods(node.value, name) for name in (*BY_KEY, "__iter__")):
            return
        is_iterable = self.spec.is_iterable and bool(methods(node.value, "__iter__"))
        usage = CodeUsage.of_methods(node.value, node.path, *(STREAMING if is_iterable else BY_KEY))
        by_key = KeyUse.SELECTS if is_iterable else key_use(node.value)
        found.append(AnalysedDataset(node, usage, is_iterable, by_key))

    def _usage_of(self, name: str) -> CodeUsage:
        usage = CodeUsage()
        if self._reads_code:
            self._attempt(usage.follow_callable, getattr(self.spec, name), name)
        return usage

    @lazy_property
    def init_usage(self) -> CodeUsage:
        return self._usage_of("worker_init_fn")

    @property
    def init_sets_up(self) -> bool:
        """Whether worker_init_fn may change the dataset."""
        usage = self.init_usage
        return not self._reads_code or not usage.names.isdisjoint({bytecode.STORE, "dataset"})

    @lazy_property
    def usages(self) -> list[CodeUsage]:
        """All that a worker runs, as far as it can be followed."""
        loading = [dataset.usage for dataset in self.datasets]
        return [*loading, self._usage_of("collate_fn"), self.init_usage]

    def methods_called_on(self, value: Any) -> set[str]:
        return {method for usage in self.usages for method in usage.methods_called_on(value)}

    def methods_called_on_items(self, container: Any) -> set[str]:
        return {
            method for usage in self.usages for method in usage.methods_called_on_items(container)
        }

    def code_names(self, *names: str) -> bool:
        """Whether the code that a worker runs mentions any of these variables or attributes."""
        return any(name in usage.names for usage in self.usages for name in names)

    @property
    def may_add_attributes(self) -> bool:
        """Whether loading may give the dataset something new, such as a generator."""
        assigning = {bytecode.STORE, "setattr", "set_random_seed"}
        seen = any(not each.usage.names.isdisjoint(assigning) for each in self.datasets)
        return seen or not self._reads_code or bool(self.failure)

    def make_seeder(self) -> Seeder:
        spec = self.spec
        looks_again = self.may_add_attributes
        needs_seeds = any(dataset.usage.may_need_a_seed for dataset in self.datasets)
        may_skip = spec.threads == 1 and self._reads_code and not (needs_seeds or self.failure)

        def look_again() -> dict[str, Any]:
            nodes = discovery.walk(spec, loads_here=True, whole=True) if looks_again else []
            return discovery.seedable(nodes)

        return Seeder(discovery.seedable(self.nodes), look_again, may_skip=may_skip)


def _check_bytecode() -> None:
    if not bytecode.is_understood():
        raise NotImplementedError("this Python's bytecode is new to stoker")
