"""Keeps copies of a user's data file from being read by anyone who cannot read the file itself."""

import os
import stat
from pathlib import Path


def _readers_of(source: Path, group: int) -> int:
    """The permission bits that a folder of copies may have, if it belongs to that group."""
    file, folders = source.stat(), [folder.stat() for folder in source.resolve().parents]

    def group_may(status: os.stat_result, bit: int) -> bool:
        """Whether all members of `group` have a permission, which `bit` gives as one of the `S_I*OTH` bits."""
        by_group, by_others = status.st_mode >> 3 & bit, status.st_mode & bit
        return bool(by_group and (by_others or status.st_gid == group))

    if not (group_may(file, stat.S_IROTH) and all(group_may(folder, stat.S_IXOTH) for folder in folders)):
        return stat.S_IRWXU
    everyone = file.st_mode & stat.S_IROTH and all(folder.st_mode & stat.S_IXOTH for folder in folders)
    return stat.S_IRWXU | (file.st_mode & 0o066 | 0o011) & (0o077 if everyone else 0o070)


def restrict_copies(folder: Path, *sources: Path) -> None:
    """Makes the folder if it is missing, and closes it and its contents to all who cannot read the sources."""
    folder.mkdir(parents=True, exist_ok=True)
    folder, allowed = folder.resolve(), 0o777  # It may be a link to another disk.
    for source in sources:
        allowed &= _readers_of(source, folder.stat().st_gid)
    for path in (folder, *folder.rglob("*")):
        status = path.lstat()
        if status.st_mode & 0o777 & ~allowed and status.st_uid == os.geteuid() and not stat.S_ISLNK(status.st_mode):
            path.chmod(stat.S_IMODE(status.st_mode) & (allowed | ~0o777))
