import contextlib
import time
from collections.abc import Iterator

import torch


class Speedometer:
    """Throughput since the last reading, leaving out validation and saving."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start, self._waited, self._images = time.perf_counter(), 0.0, 0

    @contextlib.contextmanager
    def loading(self, images: int) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._waited += time.perf_counter() - start
        self._images += images

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        start = self._now()
        yield
        self._start += self._now() - start

    def read(self) -> dict[str, float]:
        now = self._now()
        elapsed = now - self._start
        values = {"speed/images_per_s": self._images / elapsed, "speed/data_wait": self._waited / elapsed}
        self._start, self._waited, self._images = now, 0.0, 0
        return values

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()
