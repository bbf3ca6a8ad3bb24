"""Keeps the gaps in a host's heap from piling up, as they do when each pass has other shapes."""

import psutil

from stoker.hardware import Device

SLACK = 1.1


class HeapWatch:
    """Handing the gaps back makes the next step fault its pages in again, so it is done only on growth."""

    def __init__(self, device: Device) -> None:
        self._device, self._process = device, psutil.Process()
        self._needed, self._is_compact = 0, True

    def after_step(self) -> None:
        memory = self._process.memory_info()
        held = memory.rss - getattr(memory, "shared", 0)
        if self._is_compact:
            self._needed, self._is_compact = max(self._needed, held), False
        elif held > SLACK * self._needed:
            self._device.release_memory()
            self._is_compact = True
