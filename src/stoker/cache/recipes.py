"""Caching on the fast image path, where the steps after a decode are known before it is done.

That lets the store keep the result of a fixed step that shrinks the image, in place of the decoded
file, and lets a crop read only its own rows.
"""

from __future__ import annotations

import io
import time
from collections import Counter
from types import FrameType
from typing import Any, NamedTuple

from PIL import Image

from stoker.cache import files, session
from stoker.cache.pillow import CachedLoad, Effects, uncached
from stoker.cache.session import CacheSession
from stoker.cache.store import Entry
from stoker.images import _kernels, checks, deferred, pillow_ops, recipes
from stoker.images.counts import thread
from stoker.images.patches import count_fast
from stoker.images.recipes import Crop, Pixels, Recipe, Resize, Size, Step, Transpose

# A resize is taken as fixed if this share of the recent images had one like it.
MIN_FIXED_SHARE = 0.3
MAX_RECENT = 256
MIN_EVIDENCE = 8  # resizes, before one is kept beside an image that is already there


class _ResizeHistory:
    """The recent sizes, which tell a fixed resize from a random one that is not worth storing.

    A fixed one has something in common from image to image: its size, one side, or its factor.
    """

    def __init__(self) -> None:
        self.images = 0
        self._seen: Counter[tuple[Any, ...]] = Counter()

    def add_image(self) -> None:
        self.images += 1
        if self.images >= MAX_RECENT:
            self.images //= 2
            self._seen = Counter({trait: n // 2 for trait, n in list(self._seen.items()) if n > 1})

    def add_resize(self, before: Size, after: Size, kind: tuple[Any, ...]) -> int:
        """How many recent resizes were like this one, itself included."""
        width, height = after
        traits = {
            "width": width,
            "height": height,
            "short side": min(after),
            "long side": max(after),
            "factor": round(before[0] / width, 2),
        }
        seen = self._seen
        seen.update((*kind, *trait) for trait in traits.items())
        return max(seen[(*kind, *trait)] for trait in traits.items())


class _Origin(NamedTuple):
    """The label of a recipe whose pixels follow from a file and from steps that may be fixed."""

    cache: CacheSession
    history: _ResizeHistory
    key: bytes
    steps: tuple[str, ...]
    root: _Cached  # the decoded file
    root_pixels: int

    def derive(self, source: Recipe, made: Recipe) -> Recipe:
        step = made.step
        if type(step) is Transpose:
            made.origin = self._after(made, "", int(step.method))
        elif type(step) is Crop and _is_centered(step, made.size):
            name = "" if made.size == source.size else "crop"
            made.origin = self._after(made, name, step.left, step.top, step.fill)
        elif type(step) is Resize:
            made.origin = origin = self._after(made, "resize", step.filter)
            if made.size[0] * made.size[1] < self.root_pixels:
                count = self.history.add_resize(source.size, made.size, (origin.steps, step.filter))
                is_fixed = count >= MIN_FIXED_SHARE * self.history.images
                is_kept = is_fixed and (count >= MIN_EVIDENCE or self.root.entry is None)
                cached = _Cached(self.cache, origin.key, made, is_kept=is_kept, is_file=False)
                made = Recipe(made.mode, made.size, cached, made.depth)
                made.origin = origin
        return made

    def _after(self, made: Recipe, name: str, *arguments: int) -> _Origin:
        key = files.digest(self.key, type(made.step).__name__, made.size, arguments)
        return self._replace(key=key, steps=(*self.steps, name) if name else self.steps)


def _is_centered(step: Crop, size: Size) -> bool:
    width, height = step.source.size
    return abs(2 * step.left + size[0] - width) <= 1 and abs(2 * step.top + size[1] - height) <= 1


class _Cached:
    """A step whose pixels are in the store, as `tobytes` gives them, or else are `inner`'s."""

    def __init__(
        self, cache: CacheSession, key: bytes, inner: Recipe | None, *, is_kept: bool, is_file: bool
    ) -> None:
        self.entry: Entry | None = cache.find(key)
        self.inner = inner if self.entry is None else None
        self._cache = cache
        self._key = key
        self._is_kept = is_kept and not session.is_inner()
        self._is_file = is_file
        self._is_new = True

    def compute(self, recipe: Recipe, left: int, top: int, right: int, bottom: int) -> Pixels:
        cache = self._cache
        inner = self.inner
        is_new = self._is_new
        self._is_new = False
        if is_new and (inner is None or self._is_file):
            cache.count(hit=inner is None)
        if inner is None:
            return self._read(recipe, left, top, right, bottom)
        if not (is_new and self._is_kept) or session.is_inner():
            return inner.read(left, top, right, bottom)
        began = time.perf_counter()
        with session.keeping_only_the_result():
            if cache.admits(self._key, recipe.size[0] * recipe.size[1] * len(recipe.mode)):
                pixels = inner.evaluate()
                if checks.failure is None:
                    cache.put(self._key, _kernels.to_bytes(pixels))
            region = inner.read(left, top, right, bottom)
        cache.spent(time.perf_counter() - began)
        return region

    def _read(self, recipe: Recipe, left: int, top: int, right: int, bottom: int) -> Pixels:
        store = self._cache.store
        entry = self.entry
        assert store is not None and entry is not None
        depth = len(recipe.mode)
        stride = recipe.size[0] * depth
        rows = store.read_array(entry.offset + top * stride, (bottom - top) * stride)
        if depth == 1:
            return rows.reshape(-1, stride)[:, left:right]
        out = recipes.empty("RGB", (right - left, bottom - top))
        _kernels.add_padding(rows[3 * left :], out, stride)
        if not self._is_file:
            out &= 0xFFFFFF  # a decoder leaves each pixel's fourth byte at 255, and a resize at 0
        return out

    def replay(self, recipe: Recipe) -> Image.Image:
        """What is stored was open to spot checks when it was made."""
        if self.inner is not None:
            return self.inner.replay()
        return recipes.to_image(recipe.mode, self._read(recipe, 0, 0, *recipe.size))


class _Reload(NamedTuple):
    """A file that Pillow has decoded before, and so will again."""

    data: bytes
    fields: dict[str, Any]  # those that `draft` and `seek` set

    def compute(self, recipe: Recipe, left: int, top: int, right: int, bottom: int) -> Pixels:
        recipe.keep(pixels := recipes.pixels_of(self.replay(recipe)))
        return pixels[top:bottom, left:right]

    def replay(self, recipe: Recipe) -> Image.Image:
        with uncached():
            image = Image.open(io.BytesIO(self.data))
            vars(image).update(self.fields, tile=list(self.fields["tile"]))
            image.load()
            return image.copy()


def load_as_recipe(load: CachedLoad, effects: Effects | None) -> bool:
    """False: this image is not one for the fast path, and is as it was."""
    image = load.image
    cache = load.cache
    has_room = recipes.held.size <= recipes.MAX_HELD_BYTES
    if not (deferred.is_usual(image) and has_room and checks.ready("crop")):
        return False
    root = _Cached(cache, load.pixels_key, None, is_kept=True, is_file=True)
    recipe = Recipe(image.mode, image.size, root)
    if effects is None or root.entry is None:
        root.entry = None
        root.inner = _decode(load, effects)
        if root.inner is None:
            return True
    if image.fp is not None and effects is not None:
        effects.repeat(image, recipe)
    image.im = recipe
    history = cache.memo.get(_ResizeHistory) or cache.memo.setdefault(
        _ResizeHistory, _ResizeHistory()
    )
    history.add_image()
    pixels = image.width * image.height
    recipe.origin = _Origin(cache, history, load.pixels_key, (), root, pixels)
    count_fast(pixels if root.inner is None else 0, 100 + pixels / 300)
    return True


def _decode(load: CachedLoad, effects: Effects | None) -> Recipe | None:
    """A recipe for the file. None: Pillow has loaded it, in a way that cannot be repeated."""
    image = load.image
    if effects is None:
        load.begin()
    found = deferred.defer_decode(image)
    if isinstance(found, Recipe):
        return found if effects is not None or load.end() else None
    if effects is not None:
        names = "_mode", "_size", "decoderconfig"
        fields = {name: vars(image)[name] for name in names} | {"tile": list(image.tile)}
        step: Step = _Reload(load.data(), fields)
        recipe = Recipe(image.mode, image.size, step)
        recipe.hold(len(load.data()))
        return recipe
    if (counts := thread.counts) is not None:
        counts.add_slow(f"decoding {found}", image.width * image.height)
    load.cache.spent(load.decode())
    return Recipe.of(image.mode, recipes.pixels_of(image)) if load.end() else None


def can_stay_deferred(image: Any, caller: FrameType) -> bool:
    """Whether `load` need not compute the pixels."""
    return pillow_ops.discards_result(caller) and deferred.recipe_in(image) is not None
