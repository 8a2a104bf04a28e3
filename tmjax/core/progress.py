"""Progress bars."""

import time
from typing import Any, Self

_DELAY_SECONDS = 3.0


class Bar:
    """A bar that appears at once if `wanted`, never if that is False, and by default 3 seconds after its first use."""

    def __init__(self, total: int, unit: str, wanted: bool | None) -> None:
        self.total, self.unit, self.wanted = total, unit, wanted
        self.began: float | None = None
        self.drawn: Any = None

    @property
    def visible(self) -> bool:
        self.began = self.began or time.perf_counter()
        return time.perf_counter() - self.began > _DELAY_SECONDS if self.wanted is None else self.wanted

    def show(self, count: int, note: str = "") -> None:
        """Move the bar to `count`."""
        if not self.visible:
            return
        if self.drawn is None:
            from tqdm import tqdm  # slow to import

            self.drawn = tqdm(total=self.total, unit=self.unit, initial=count)
        self.drawn.set_postfix_str(note, refresh=False)
        self.drawn.update(count - self.drawn.n)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self.drawn is not None:
            self.drawn.close()
