"""The process-wide state that a sample takes with it when it parks."""

import sys
from types import FrameType
from typing import Any

import numpy as np

from asyncload._order.generators import restore_generators
from asyncload._workers import seeding
from asyncload._wrap import random_state

# These two exist from NumPy 1.24 on, but not every version's stubs list them.
_get_bits = np.random.get_bit_generator  # type: ignore[attr-defined,unused-ignore]
_set_bits = np.random.set_bit_generator  # type: ignore[attr-defined,unused-ignore]

Saved = tuple[Any, ...]

# Copying NumPy's state takes 100 µs, so a parked sample keeps the generator and leaves a spare.
_spares: list[Any] = []
_resting_grad = True


def rest() -> None:
    """With no sample in progress, note the worker's own grad mode: user code may have set it."""
    global _resting_grad
    torch = sys.modules.get("torch")
    _resting_grad = torch is None or torch.is_grad_enabled()


def touch() -> None:
    """Have the one visible effect of `save` and `restore`: NumPy forgets a spare normal draw.

    An open that does not park calls this, so that draws are the same whether or not it parked.
    """
    _set_bits(_get_bits())


def save() -> Saved:
    """Take the generators and the grad mode, leaving the worker's for the next."""
    bits = _get_bits()
    _set_bits(_spares.pop() if _spares else type(bits)(0))
    torch, held = sys.modules.get("torch"), seeding.held.found and seeding.held.save()
    if torch is None:
        return random_state.get_state(), bits, None, True, held
    grad = torch.is_grad_enabled()
    if grad != _resting_grad:
        torch.set_grad_enabled(_resting_grad)
    return random_state.get_state(), bits, torch.default_generator.get_state(), grad, held


def restore(saved: Saved) -> None:
    python_state, bits, torch_state, grad, held = saved
    if held:
        restore_generators(held)
    random_state.set_state(python_state)
    _spares.append(_get_bits())
    _set_bits(bits)
    if torch_state is not None:
        torch = sys.modules["torch"]
        torch.default_generator.set_state(torch_state)
        if torch.is_grad_enabled() != grad:
            torch.set_grad_enabled(grad)


def can_leave() -> bool:
    """False inside an import, inference mode or autocast, which other samples would then see."""
    torch = sys.modules.get("torch")
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:  # a greenlet's frames end at its own first call
        if frame.f_code.co_name == "_find_and_load":
            return False
        frame = frame.f_back
    return torch is None or not (
        torch.is_inference_mode_enabled() or torch._C._is_any_autocast_enabled()
    )
