"""Fetches the files of one commit on the Hub. A file is missing only if the Hub has said so."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import xxhash

from shoal._base.atomic_writes import write_json
from shoal._base.model_side_files import side_files
from shoal._base.paths import cache_folder
from shoal._base.stored_json import decode_json
from shoal.errors import ConfigError

_log = logging.getLogger("shoal")


@dataclass(frozen=True)
class HubCommit:
    setting: str
    """The flag or argument that named the model, for errors."""
    name: str
    revision: str

    def fetch(self, files: Sequence[str], *, optional: bool = False) -> Path | None:
        """The first of `files` that the commit has. If the Hub does not answer, the first that is cached.

        With HF_HUB_OFFLINE set, the user has said that the cache is complete, so an `optional` file may be absent.
        """
        from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

        # Each is a path, or None if the cache does not know, or else a mark that the Hub has no such file.
        cached = {file: try_to_load_from_cache(self.name, file, revision=self.revision) for file in files}
        for file in (file for file in files if isinstance(cached[file], str | None)):
            try:
                return Path(hf_hub_download(self.name, file, revision=self.revision))
            except errors.RemoteEntryNotFoundError:
                continue
            except Exception as error:  # The hub client and its HTTP library share no narrower base.
                found = next((Path(path) for path in cached.values() if isinstance(path, str)), None)
                if found or (optional and constants.HF_HUB_OFFLINE):
                    return found
                raise ConfigError(
                    f"Cannot fetch {file} of {self.setting} {self.name} from the Hub. Check the network, and for a "
                    f"gated model `hf auth login`. If the cache has all that the model needs, set HF_HUB_OFFLINE=1. "
                    f"The cause: {cause_of(error)}"
                ) from error
        return None

    def fetch_side_files(self) -> None:
        """Downloads the tokenizer, licence and so on before training, so that the export needs no network."""
        from huggingface_hub import constants, list_repo_files

        if constants.HF_HUB_OFFLINE or cached_side_files(self.name, self.revision) is not None:
            return
        try:
            names = list_repo_files(self.name, revision=self.revision)
        except Exception as error:  # As above. The weights are here, so the run can go on.
            _log.warning(
                f"The Hub does not list the files of {self.setting} {self.name}. Besides the weights, the export will "
                f"have only those that are cached, and may lack a licence or a processor. The cause: {cause_of(error)}"
            )
            return
        for file in (wanted := side_files(names)):
            self.fetch([file])
        with contextlib.suppress(OSError):  # The Hub is then asked again.
            (listing := _listing(self.name, self.revision)).parent.mkdir(parents=True, exist_ok=True)
            write_json(listing, wanted)


def cached_side_files(name: str, revision: str | None) -> list[str] | None:
    """A commit's side files, if the cache has them all. A commit never changes, so the Hub need not be asked."""
    from huggingface_hub import try_to_load_from_cache

    try:
        files = decode_json(_listing(name, revision).read_bytes(), list[str])
    except (OSError, ValueError):
        return None
    found = (try_to_load_from_cache(name, file, revision=revision) for file in files)
    return files if all(isinstance(path, str) for path in found) else None


def _listing(name: str, revision: str | None) -> Path:
    from huggingface_hub import constants

    commit = f"{constants.ENDPOINT}/{name}@{revision}"
    return cache_folder() / "hub" / f"{xxhash.xxh3_128_hexdigest(commit.encode(errors='replace'))}.json"


def cause_of(error: BaseException) -> str:
    """Describes an error in one line. The Hub's client disguises a refusal as a cache miss, which this undoes."""
    if type(error).__name__ == "LocalEntryNotFoundError":
        error = error.__cause__ or error
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
