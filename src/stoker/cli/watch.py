"""Inside a script: learns of each loader that it makes and iterates, torch's or stoker's."""

from __future__ import annotations

import functools
import os
import sys
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from stoker.doctor import locations
from stoker.serving import TORCH_LOADER, subclasses

_MAX_FRAMES_SHOWN = 2

Site = tuple[tuple[str, int], ...]  # the user's files and lines, innermost first


@dataclass(eq=False)
class Role:
    """A loader as its user thinks of it: one that is made anew for each epoch keeps its role."""

    site: Site
    number: int  # among those from this site
    label: str
    dataset_id: int
    was_iterated: bool = False


class Watch:
    """The hook that gives each loader a role, and runs `on_iter(start, loader, role)` at iter()."""

    def __init__(
        self,
        on_role: Callable[[Role], None],
        on_iter: Callable[[Callable[[], Any], Any, Role], Any],
        *,
        tells_datasets_apart: bool,
    ) -> None:
        """`tells_datasets_apart`: another dataset means another role. All are then kept alive."""
        self._on_role = on_role
        self._on_iter = on_iter
        self._datasets: list[Any] | None = [] if tells_datasets_apart else None
        self._by_site: dict[Site, list[Role]] = {}
        self._by_loader: dict[int, Role] = {}  # by id, as a subclass may define __eq__
        set_attribute = TORCH_LOADER.__setattr__

        # The one thing that all loaders do, even those that never call torch's __init__.
        @functools.wraps(set_attribute)
        def notice_dataset(loader: Any, name: str, value: Any) -> None:
            set_attribute(loader, name, value)
            if name == "dataset" and get_worker_info() is None:
                subclasses.around_iter(type(loader), self._iterate)
                self._role_of(loader)

        TORCH_LOADER.__setattr__ = notice_dataset
        subclasses.around_iter(TORCH_LOADER, self._iterate)

    def _iterate(self, start: Callable[[], Any], loader: Any) -> Any:
        if get_worker_info() is not None:  # a loader in a worker is part of the dataset
            return start()
        role = self._role_of(loader)
        role.was_iterated = True
        return self._on_iter(start, loader, role)

    def _role_of(self, loader: Any) -> Role:
        if (role := self._by_loader.get(id(loader))) is None:
            role = self._by_loader[id(loader)] = self._choose_role(loader)
            weakref.finalize(loader, self._by_loader.pop, id(loader)).atexit = False
        return role

    def _choose_role(self, loader: Any) -> Role:
        frames = traceback.walk_stack(sys._getframe())
        places = ((frame.f_code.co_filename, line) for frame, line in frames)
        site = tuple(place for place in places if locations.is_users(place[0]))
        dataset = vars(loader).get("dataset")
        roles = self._by_site.setdefault(site, [])
        for role in reversed(roles):
            if role.was_iterated and (self._datasets is None or role.dataset_id == id(dataset)):
                return role
        if self._datasets is not None:
            self._datasets.append(dataset)
        lines = (f"{os.path.basename(file)}:{line}" for file, line in site[:_MAX_FRAMES_SHOWN])
        label = f"{type(loader).__name__}({type(dataset).__name__})"
        label += f" #{len(roles) + 1}" * bool(roles) + f" at {' from '.join(lines)}" * bool(site)
        roles.append(Role(site, len(roles), label, id(dataset)))
        self._on_role(roles[-1])
        return roles[-1]
