"""Refuses a framework's version that has not been tested. Shoal overrides parts that change between versions."""

from packaging.version import Version

from shoal.errors import ConfigError


def check_version(package: str, version: str, lowest: str, below: str) -> None:
    if not Version(lowest).release <= Version(version).release < Version(below).release:
        raise ConfigError(
            f"Shoal does not support {package} {version}. It is tested from {lowest} to below {below}. "
            f"Run: pip install '{package}>={lowest},<{below}'"
        )
