"""How `shoal status` and the report word times."""

import time

from shoal._base import duration


def seconds(value: float) -> str:
    return f"{value:.2f} s" if value < 60 else duration(value)


def date(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(unix_time))


def describe_silence(since: float, *, is_live: bool) -> str:
    """`is_live` says that the driver is known to exist. At a URL, that is known only on its own machine."""
    ago = f" ({duration(elapsed)} ago)" if (elapsed := time.time() - since) > 0 else ""  # Its clock may be ahead.
    why = "Its process exists, but is frozen" if is_live else "It is dead, frozen, or cut off from the storage"
    return f"The driver has been silent since {date(since)}{ago}. {why}."
