"""Guessing the next pass's epoch from the ones before."""


class EpochPredictor:
    """Callers count up, perhaps in strides, and may name each epoch several times running."""

    def __init__(self) -> None:
        self._epoch = -1
        self._named = False
        self._run = 0
        self._last_run = 1
        self._stride = 1
        self._last_stride = 1

    def record(self, epoch: int, *, named: bool) -> None:
        if epoch != self._epoch:
            if self._run:
                self._last_run = self._run
                self._last_stride, self._stride = self._stride, epoch - self._epoch
            self._run = 0
        self._epoch, self._named = epoch, named
        self._run += 1

    def next_epoch(self) -> int:
        if not self._named:
            return self._epoch + 1
        if self._run != self._last_run:
            return self._epoch
        return self._epoch + (self._stride if self._stride == self._last_stride > 0 else 1)
