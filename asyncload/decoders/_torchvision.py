"""A warning for code that hands our NumPy pictures to torchvision's transforms.

Most v2 transforms return a NumPy array untouched, and `ToImage` and `ToTensor` take its axes for
height, width and channels. Neither raises, so the pairing is looked for in the user's code.
"""

import functools
import logging
import sys
import types
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from asyncload.decoders._auto import auto
from asyncload.decoders._checks import PictureDecoder
from asyncload.decoders._image import image
from asyncload.decoders._video import video

_MAX_VALUES = 10_000  # visited in all, since user code may refer to a whole model or dataset
_MAX_MEMBERS = 100  # visited in one container
_LIBRARIES = {"asyncload", "numpy", "PIL", "torch", "torchvision", *sys.stdlib_module_names}
# Code that names one of these is taken to convert the array itself. `torch.tensor` is left out,
# because it is more often for the label.
_CONVERSIONS = {"from_numpy", "as_tensor", "tv_tensors", "fromarray", "transpose", "moveaxis"}


def warn_if_torchvision_gets_numpy(decode: object, transform: object) -> None:
    """Warn if these functions use a NumPy picture decoder and torchvision, and never convert."""
    if "torchvision.transforms" not in sys.modules:
        return
    try:
        paired = _are_paired(decode, transform)
    except Exception:  # the user's objects, such as dead proxies, may raise when merely looked at
        return
    if paired:
        logging.getLogger("asyncload").warning(
            "decode or transform uses torchvision's transforms, and an asyncload decoder that "
            "gives NumPy arrays. Most of those transforms silently leave a NumPy array as it is, "
            "and ToImage and ToTensor scramble its axes. Give the decoder tensor=True, as in "
            "decoders.image(224, tensor=True)."
        )


def _are_paired(decode: object, transform: object) -> bool:
    decoder = factory = asks_for_tensors = torchvision = False
    for value in islice(_reachable(decode, transform), _MAX_VALUES):
        if isinstance(value, types.CodeType):
            if _CONVERSIONS.intersection(value.co_names):
                return False
            asks_for_tensors |= any(type(c) is tuple and "tensor" in c for c in value.co_consts)
        elif isinstance(value, types.BuiltinFunctionType) and value.__name__ in _CONVERSIONS:
            return False
        decoder |= isinstance(value, PictureDecoder) and value.gives_numpy()
        factory |= any(value is maker for maker in (image, video, auto))
        torchvision |= any(name.startswith("torchvision.transforms") for name in _modules_of(value))
    return torchvision and (decoder or (factory and not asks_for_tensors))


def _modules_of(value: Any) -> list[str]:
    """The modules that define a function or class, or an object's class and its bases."""
    if isinstance(value, types.ModuleType):
        return [value.__name__]
    owners = [value] if isinstance(value, types.FunctionType | type) else type(value).__mro__
    return [str(owner.__module__) for owner in owners]


def _reachable(*roots: object) -> Iterator[Any]:
    """What the roots hold or refer to, nearest first, without entering libraries' code."""
    queue, seen = deque(roots), {}
    while queue:
        value = queue.popleft()
        if id(value) not in seen:
            seen[id(value)] = value  # keeps the id from being used again
            yield value
            queue.extend(_referents(value))


def _referents(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(islice(dict.values(value), _MAX_MEMBERS))
    if type(value) in (list, tuple):
        return list(value[:_MAX_MEMBERS])
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.ModuleType):
        return []
    if not isinstance(value, types.FunctionType | type):
        return [type(value), vars(value)] if type(value).__dictoffset__ else []
    if _modules_of(value)[0].partition(".")[0] in _LIBRARIES:
        return []
    if isinstance(value, type):
        return [*vars(value).values(), *value.__bases__]
    return _used_by(value)


def _used_by(function: types.FunctionType) -> list[Any]:
    """A function's code, defaults, closure and globals, and the attributes of modules it names."""
    codes = [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
    names = {name for code in codes for name in code.co_names}
    empty = types.CellType()
    used = [cell.cell_contents for cell in function.__closure__ or () if cell != empty]
    used += [function.__globals__[name] for name in names & function.__globals__.keys()]
    modules = [value for value in used if isinstance(value, types.ModuleType)]
    for module in modules:
        for name in names & vars(module).keys():
            used.append(member := vars(module)[name])
            if isinstance(member, types.ModuleType) and member not in modules:
                modules.append(member)
    return [*codes, *used, function.__defaults__, function.__kwdefaults__]
