"""Waiting on a condition, since nothing here may depend on how fast the machine is."""

import time
from collections.abc import Callable
from typing import TypeVar

PATIENCE_SECONDS = 180
POLL_SECONDS = 0.3
NOTABLE_SECONDS = 2

T = TypeVar("T")


def until(what: str, look: Callable[[], T | None]) -> T:
    """The first true result of `look`. A command or a request that fails counts as false."""
    started, failure = time.monotonic(), None
    while time.monotonic() < started + PATIENCE_SECONDS:
        try:
            if found := look():
                if (waited := time.monotonic() - started) > NOTABLE_SECONDS:
                    print(f"waited {waited:.0f} s for {what}", flush=True)
                return found
        except (OSError, RuntimeError) as error:
            failure = error
        time.sleep(POLL_SECONDS)
    raise AssertionError(f"gave up waiting for {what}") from failure
