"""Seeds the global generators, and those that user code holds, for one stage of one sample."""

import contextlib
import random
import struct
import sys
from collections.abc import Iterator

import numpy as np
from xxhash import xxh3_64_intdigest

from asyncload._ipc.objects import state_bytes
from asyncload._order.generators import HeldGenerators, restore_generators

# Saved states rely on these numbers and on the hash below to reproduce their augmentation.
LOOKUP, DECODE, TRANSFORM, COLLATE, FROZEN, START, PROCESS = range(7)

_KEY = struct.Struct("<4Q").pack
_MASK = 2**64 - 1
_seed_python = super(random.Random, random.seed.__self__).seed  # type: ignore[attr-defined]
_python = random.seed.__self__  # type: ignore[attr-defined]

held = HeldGenerators({})  # those of the code that this process is running


def seed_sample(seed: int, epoch: int, position: int, stage: int, *, twins: bool = True) -> int:
    """Give each generator its own stream: two of the three would otherwise draw alike.

    Without `twins`, held generators that started equal run on from the sample's last stage.
    """
    key = xxh3_64_intdigest(_KEY(seed & _MASK, epoch & _MASK, position & _MASK, stage))
    _seed_python(key)
    _python.gauss_next = None
    np.random.seed(key >> 32)
    if torch := sys.modules.get("torch"):
        # `torch.manual_seed` is 100 times slower. `torch.initial_seed()` must fit an int64, and
        # the draws depend only on the low bits.
        torch.default_generator.manual_seed(key & _MASK >> 1)
    if held.found:
        held.seed(key, twins=twins)
    return key


@contextlib.contextmanager
def holding(generators: HeldGenerators) -> Iterator[None]:
    """Have `seed_sample` seed these too, and then put them back as they were."""
    global held
    outer, held, saved = held, generators, generators.save()
    try:
        yield
    finally:
        held = outer
        restore_generators(saved)


def generator_states() -> tuple[object, ...]:
    """Comparable snapshots, to tell whether anything was drawn."""
    torch = sys.modules.get("torch")
    return (
        random.getstate(),
        repr(np.random.get_state(legacy=False)),
        torch and torch.get_rng_state().numpy().tobytes(),
        [state_bytes(generator) for generator in held.found.values()],
    )


@contextlib.contextmanager
def borrowed_generators() -> Iterator[None]:
    """Lets the training process decode as a worker would, and leaves no trace in it."""
    import torch

    python, numpy, tensor = random.getstate(), np.random.get_state(False), torch.get_rng_state()
    bits = np.random.mtrand.get_bit_generator()
    threads = torch.get_num_threads()
    np.random.mtrand.set_bit_generator(np.random.MT19937(0))
    torch.set_num_threads(1)  # a parallel sum rounds differently
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            yield
    finally:
        torch.set_num_threads(threads)
        random.setstate(python)
        np.random.mtrand.set_bit_generator(bits)
        np.random.set_state(numpy)
        torch.set_rng_state(tensor)
