"""The fast versions of torchvision's conversions to a tensor, and of Normalize.

A conversion, and the scaling and normalization after it, map each byte of a channel to one float.
That map is not rewritten here. The library's own transforms are run on an image of all 256 bytes,
and their result is the table, and shows the type and strides to give.
"""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.nn.modules import module as torch_modules

from stoker.compat.plain_tensors import is_plain
from stoker.images import _kernels, checks, crop_draws, outputs, pillow_ops, recipes
from stoker.images.deferred import is_usual, recipe_for, recipe_in
from stoker.images.patches import UNCOUNTED, Declined, Patch, count_fast

MAX_TABLES = 64
_RAMP_SIZE = 256, 5
_NUMBERS = frozenset({float, int})

Floats = tuple[float, ...]
Transform = Callable[[Any], Any]
# Reads what a transform's result depends on. None: this one cannot go into a table.
Parameters = Callable[[Any], Any]

_converters: set[type] = set()
_pointwise: dict[type, Parameters] = {}
_filters: dict[Any, int] = {}  # Pillow's, by torchvision's
_image_types: set[type] = {torch.Tensor}
_wraps_results: Callable[[], bool] = bool


def _memory(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.nbytes


def _is_eager() -> bool:
    """Whether nothing records or redirects torch's operations, which the kernels would escape."""
    return not (
        torch._C._is_tracing()
        or torch._C._len_torch_function_stack()
        or torch._C._len_torch_dispatch_stack()
    )


class Table(NamedTuple):
    """What some transforms make of an image."""

    values: torch.Tensor | None  # 256 for each channel. None: the bytes themselves
    kind: type[torch.Tensor]
    interleaved: bool

    def apply(self, pixels: recipes.Pixels) -> torch.Tensor:
        height, width = pixels.shape
        shape = 1 if pixels.itemsize == 1 else 3, height, width
        strides = _strides(*shape, self.interleaved)
        dtype = torch.uint8 if self.values is None else torch.float32
        out = outputs.allocate(shape, strides, dtype, self.kind is torch.Tensor)
        if self.values is None:
            _kernels.drop_padding(pixels, _memory(out))
        else:
            _kernels.look_up(pixels, _memory(self.values), _memory(out), self.interleaved)
        return out if self.kind is torch.Tensor else torch.Tensor._make_subclass(self.kind, out)


def _strides(channels: int, height: int, width: int, interleaved: bool) -> tuple[int, int, int]:
    return (1, width * channels, channels) if interleaved else (height * width, width, 1)


_tables: dict[tuple[Any, ...], Table | None] = {}


def _run(transforms: Sequence[Transform], value: Any) -> Any:
    for transform in transforms:
        value = transform(value)
    return value


def _make_table(transforms: Sequence[Transform], mode: str) -> Table | None:
    width, height = _RAMP_SIZE
    ramp = Image.frombytes("L", _RAMP_SIZE, bytes(range(width)) * height)
    with checks.counting_in(None):
        try:
            result = _run(transforms, ramp.convert(mode))
        except (TypeError, ValueError, RuntimeError):
            return None  # the library raises it again, on the user's image
        plain = result.as_subclass(torch.Tensor)
        channels = len(mode)
        interleaved = plain.stride() == _strides(channels, height, width, True)
        planar = plain.stride() == _strides(channels, height, width, False)
        if plain.shape != (channels, height, width) or not (interleaved or planar):
            return None
        if plain.dtype == torch.float32:
            table = Table(plain[:, 0].contiguous(), type(result), interleaved)
        elif plain.dtype == torch.uint8 and interleaved:
            table = Table(None, type(result), interleaved)
        else:
            return None
        # The self-test, on other bytes and another shape.
        noise = np.random.RandomState(0).bytes(37 * 21 * channels)
        image = Image.frombytes(mode, (37, 21), noise)
        if not checks.same(table.apply(recipes.pixels_of(image)), _run(transforms, image)):
            checks.fail("the self-test of the conversion to a tensor gave another result")
            return None
    return table


def _to_tensor(image: Any, transforms: Sequence[Transform], parameters: Any) -> Any:
    """The transforms' result by a table, which `parameters` identify."""
    # A side of 1 leaves the strides ambiguous.
    if not (is_usual(image) and image._mode != "HSV" and 1 not in image._size and _is_eager()):
        if not isinstance(image, Image.Image):
            return UNCOUNTED
        cause = f"in mode {image.mode}" if _is_eager() else "inside a torch mode or trace"
        return Declined(f"a tensor from an image {cause}", image.width * image.height)
    key = parameters, image._mode, torch.get_default_dtype(), _wraps_results()
    try:
        table = _tables[key]
    except KeyError:
        if len(_tables) >= MAX_TABLES:
            _tables.clear()
        table = _tables[key] = _make_table(transforms, image.mode)
    if table is None or not checks.ready("crop") or (recipe := recipe_for(image)) is None:
        return Declined("a tensor that is not float32 or uint8", image.width * image.height)
    result = table.apply(recipe.evaluate())
    pixels = recipe.size[0] * recipe.size[1]
    count_fast(pixels * len(transforms), (30 + pixels / 500) * len(transforms))
    if checks.is_due("the conversion to a tensor"):
        duplicate = image._new(recipe)
        return checks.compare(
            "the conversion to a tensor", result, lambda: _run(transforms, duplicate)
        )
    return result


def _conversion(function: Transform) -> Callable[[Any], Any]:
    return lambda pic: _to_tensor(pic, (function,), function)


def _floats(values: Any) -> Floats | None:
    """Normalize's mean or std, if it is one plain number for each channel."""
    if type(values) is torch.Tensor:
        is_usual_tensor = is_plain(values) and values.dtype is torch.float32 and values.ndim == 1
        return tuple(values.tolist()) if is_usual_tensor else None
    is_sequence = type(values) is list or type(values) is tuple
    return tuple(values) if is_sequence and _NUMBERS.issuperset(map(type, values)) else None


def _normalize_parameters(transform: Any) -> Any:
    mean = _floats(transform.mean)
    std = _floats(transform.std)
    return mean and std and (mean, std, bool(transform.inplace))


def _dtype_parameters(transform: Any) -> Any:
    dtype = transform.dtype
    return (dtype, bool(getattr(transform, "scale", True))) if dtype is torch.float32 else None


def _is_unobserved(transform: Any) -> bool:
    """Whether calling it does nothing but run its class's code."""
    fields = vars(transform)
    return not (
        fields.get("_forward_hooks")
        or fields.get("_forward_pre_hooks")
        or "forward" in fields
        or "_compiled_call_impl" in fields
        or torch_modules._global_forward_hooks
        or torch_modules._global_forward_pre_hooks
    )


def _fusable(transforms: Sequence[Any], start: int) -> list[Any]:
    """The parameters of the conversion at `start`, and of the steps after it that fit its table."""
    found: list[Any] = [type(transforms[start])]
    for transform in transforms[start + 1 :]:
        read = _pointwise.get(type(transform))
        if read is None or not _is_unobserved(transform) or not (parameters := read(transform)):
            break
        found.append((type(transform), parameters))
    return found


def _compose(transforms: Any, value: Any) -> Any:
    done = 0
    for position, transform in enumerate(transforms):
        if position < done:
            continue
        if type(transform) in _converters and _is_unobserved(transform):
            parameters = tuple(_fusable(transforms, position))
            stop = position + len(parameters)
            tensor = _to_tensor(value, transforms[position:stop], parameters)
            if type(tensor) is not Declined:
                value = tensor
                done = stop
                continue
        value = transform(value)
    return value


def compose(self: Any, img: Any) -> Any:
    transforms = self.transforms
    if type(transforms) not in (list, tuple) or not transforms:
        return UNCOUNTED
    return _compose(transforms, img)


def normalize(tensor: Any, mean: Any, std: Any, inplace: Any = False) -> Any:
    return _normalize(tensor, mean, std, torch.Tensor) if inplace is False else UNCOUNTED


def _normalize(tensor: Any, mean: Any, std: Any, kind: type[torch.Tensor]) -> Any:
    if not (_is_eager() and is_plain(tensor) and tensor.dtype is torch.float32):
        return UNCOUNTED
    shape = tuple(tensor.shape)
    if len(shape) != 3 or shape[0] != 3 or min(shape) < 2 or not _is_ordinary(tensor):
        return UNCOUNTED
    strides = tensor.stride()
    interleaved = strides[0] == 1
    statistics = _per_channel(_floats(mean), _floats(std))
    if strides != _strides(3, shape[1], shape[2], interleaved) or statistics is None:
        return UNCOUNTED
    if not checks.ready("normalize"):
        return UNCOUNTED
    out = outputs.allocate(shape, strides, torch.float32, kind is torch.Tensor)
    _kernels.normalize(_memory(tensor), _memory(out), *statistics, interleaved)
    count_fast(shape[1] * shape[2], 30 + shape[1] * shape[2] / 500)
    return out if kind is torch.Tensor else torch.Tensor._make_subclass(kind, out)


def _per_channel(mean: Floats | None, std: Floats | None) -> tuple[Floats, Floats] | None:
    """Three of each, if they are numbers that torch has no complaint about."""
    if not (mean and std and len(mean) in (1, 3) and len(std) in (1, 3)):
        return None
    if not (sum(map(abs, mean + std)) < 1e7 and min(map(abs, std)) > 1e-30):
        return None
    return (mean * 3)[:3], (std * 3)[:3]


def _is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether its memory holds its values, with no sign, vmap or forward-mode gradient on top."""
    return not (
        tensor.is_neg()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def normalize_v2(self: Any, inpt: Any, params: Any) -> Any:
    if type(inpt) not in _image_types or self.inplace is not False or _wraps_results():
        return UNCOUNTED
    return _normalize(inpt.as_subclass(torch.Tensor), self.mean, self.std, type(inpt))


# These skip torchvision's checks of its arguments, which cost a small image more than its pixels.


def crop(img: Any, top: Any, left: Any, height: Any, width: Any) -> Any:
    if type(img) is Image.Image and type(top) is type(left) is type(height) is type(width) is int:
        return pillow_ops.crop(img, (left, top, left + width, top + height))
    return UNCOUNTED


def hflip(img: Any) -> Any:
    return pillow_ops.transpose(img, 0) if type(img) is Image.Image else UNCOUNTED


def pad(img: Any, padding: Any, fill: Any = 0, padding_mode: Any = "constant") -> Any:
    usual = type(padding) is int and type(fill) is int and padding_mode == "constant"
    if not usual or type(img) is not Image.Image or img._mode != "RGB":
        return UNCOUNTED
    return pillow_ops.expand(img, padding, (fill, fill, fill))


def resized_crop(
    img: Any,
    top: Any,
    left: Any,
    height: Any,
    width: Any,
    size: Any,
    interpolation: Any,
    antialias: Any = True,
) -> Any:
    resample = _filters.get(interpolation) if isinstance(interpolation, enum.Enum) else None
    is_pair = (
        type(size) in (tuple, list) and len(size) == 2 and type(size[0]) is type(size[1]) is int
    )
    if resample is None or not is_pair or antialias is not True:
        return UNCOUNTED
    cropped = crop(img, top, left, height, width)
    return cropped if type(cropped) is Declined else cropped.resize((size[1], size[0]), resample)


def _crop_drawer(get_params: Any) -> Callable[[Any, Any, Any], Any]:
    def draw(img: Any, scale: Any, ratio: Any) -> Any:
        is_usual_ratio = type(ratio) is tuple and all(type(each) is float for each in ratio)
        if not (is_usual_ratio and _is_eager() and torch.get_default_dtype() is torch.float32):
            return UNCOUNTED
        quick = crop_draws.quicker(get_params)
        return UNCOUNTED if quick is None else quick(img, scale, ratio)

    return draw


def _may_be_cached(image: Any) -> bool:
    """A spot check would compute its input whole, and `cache=` would then keep that."""
    recipe = recipe_in(image)
    return recipe is not None and recipe.origin is not None


def _require_unchanged(classes: Sequence[type]) -> list[Patch]:
    methods = ("__call__", "forward", "transform", "_transform")
    return [Patch(kind, name, None) for kind in classes for name in methods if name in vars(kind)]


def make_v1_patches() -> list[Patch]:
    v1 = sys.modules["torchvision.transforms"]
    functional = v1.functional
    # If torch has lost a private name, it shows here and not in the user's sample.
    _is_ordinary(torch.empty(0, device="cpu"))
    _is_unobserved(v1.ToTensor)
    _is_eager()
    _converters.update((v1.ToTensor, v1.PILToTensor))
    _filters.update(functional.pil_modes_mapping)
    cropper = v1.RandomResizedCrop
    _pointwise[v1.Normalize] = _normalize_parameters
    _pointwise[v1.ConvertImageDtype] = _dtype_parameters
    return [
        Patch(v1.Compose, "__call__", compose),
        Patch(functional, "to_tensor", _conversion(functional.to_tensor)),
        Patch(functional, "pil_to_tensor", _conversion(functional.pil_to_tensor)),
        Patch(v1._functional_tensor, "normalize", normalize, checked=True),
        Patch(functional, "pad", pad, checked=True, unless=_may_be_cached),
        Patch(functional, "crop", crop, checked=True, unless=_may_be_cached),
        Patch(functional, "hflip", hflip, checked=True, unless=_may_be_cached),
        Patch(functional, "resized_crop", resized_crop, checked=True, unless=_may_be_cached),
        Patch(cropper, "get_params", _crop_drawer(cropper.get_params)),
        Patch(functional, "resize", None),
        Patch(functional, "normalize", None),
        *_require_unchanged((v1.ToTensor, v1.PILToTensor, v1.Normalize, v1.ConvertImageDtype)),
    ]


def make_v2_patches() -> list[Patch]:
    global _wraps_results
    v2 = sys.modules["torchvision.transforms.v2"]
    tv_tensors = sys.modules["torchvision.tv_tensors"]
    _wraps_results = tv_tensors._torch_function_helpers._must_return_subclass
    _image_types.add(tv_tensors.Image)
    _converters.update((v2.ToImage, v2.ToTensor, v2.PILToTensor))
    _pointwise[v2.Normalize] = _normalize_parameters
    _pointwise[v2.ToDtype] = _pointwise[v2.ConvertImageDtype] = _dtype_parameters
    _pointwise[v2.ToPureTensor] = lambda transform: True
    # The method became public in torchvision 0.21.
    method = "transform" if "transform" in vars(v2.Normalize) else "_transform"
    fused = v2.ToImage, v2.ToTensor, v2.PILToTensor, v2.ToDtype, v2.ConvertImageDtype
    return [
        Patch(v2.Compose, "forward", compose),
        Patch(v2.Normalize, method, normalize_v2, checked=True),
        *_require_unchanged((*fused, v2.ToPureTensor, v2.Transform)),
    ]
