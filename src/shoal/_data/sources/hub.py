"""Fetches one split of a dataset on the Hub, from one commit. None of the dataset's own code is run."""

import dataclasses
from pathlib import Path
from typing import Any

import datasets
import httpx2
from huggingface_hub import HfApi, constants, errors, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers

from shoal._base import cause_of
from shoal._data.sources.downloads import Fetched, Say, UnreachableError, cached, download, within
from shoal._data.sources.folders import choose_split, explained
from shoal._data.sources.source import DATA_FILE, Source
from shoal.errors import ConfigError

_TIMEOUT_S = 30.0
_TABLES = ("json", "csv", "parquet", "arrow", "text")
_NOT_OPTIONS = ("name", "version", "data_dir", "data_files", "description", "features")


def fetch_dataset(source: Source, revision: str | None, say: Say) -> Fetched:
    def fetch(home: Path) -> Fetched:
        commit = _commit(source, revision)
        with explained(source):
            builder, urls = choose_split(source, f"hf://datasets/{source.location}", commit)
        if builder.name not in _TABLES:
            raise ConfigError(f"{source.shown} is a dataset of the kind {builder.name}. Shoal reads tables of text.")
        say(f"Fetching {source.shown}, at commit {commit[:8]}.")
        files = [_fetch_file(source, url, commit, home / commit, say) for url in urls]
        options = _options_of(builder.config)
        # Shoal's own readers keep each value as it is written, where `datasets` would make 007 a 7.
        if options.keys() <= {"sep"} and all(DATA_FILE.fullmatch(path.name) for path in files):
            return files, commit
        with explained(source):
            into, names = str(home / commit / ".converted"), [*map(str, files)]
            rows = datasets.load_dataset(builder.name, data_files=names, split="train", cache_dir=into, **options)
        return [Path(one["filename"]) for one in rows.cache_files], commit

    return cached(source, f"{constants.ENDPOINT}/{source.unweighted}", revision, say, fetch)


def _commit(source: Source, revision: str | None) -> str:
    name, api = source.location, HfApi(constants.ENDPOINT)
    try:
        info = api.dataset_info(name, revision=revision or source.revision, timeout=_TIMEOUT_S)
        if info.gated:
            api.auth_check(name, repo_type="dataset")
        return str(info.sha)
    except errors.GatedRepoError as error:
        raise ConfigError(
            f"{name} is a gated dataset. Ask for access at {constants.ENDPOINT}/datasets/{name}, and then log in with "
            "`hf auth login`, or set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ConfigError(
            f"{name} has no revision {revision or source.revision}. Give a branch or a commit."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise ConfigError(
            f"{name} is no file or folder, and no dataset on the Hub that you may read. Check the name. "
            "For a private dataset, log in with `hf auth login`."
        ) from error
    except (httpx2.HTTPError, OSError, ValueError) as error:
        raise UnreachableError(
            f"{name} is no file or folder, and the Hub does not say whether it is a dataset. Check the name and the "
            f"network. The cause: {cause_of(error)}"
        ) from error


def _fetch_file(source: Source, url: str, commit: str, folder: Path, say: Say) -> Path:
    """The Hub's client would start an interrupted download again. A file that it has cached is used."""
    if (name := url.removeprefix(f"hf://datasets/{source.location}@{commit}/")) == url:
        raise ConfigError(f"{source.shown} names a file outside itself, {url}. If you trust that, give it as --data.")
    known = try_to_load_from_cache(source.location, name, revision=commit, repo_type="dataset")
    if isinstance(known, str):
        return Path(known)
    address = hf_hub_url(source.location, name, repo_type="dataset", revision=commit, endpoint=constants.ENDPOINT)
    download(source, address, target := folder / within(name), say, build_hf_headers())
    return target


def _options_of(config: Any) -> dict[str, Any]:
    """What the dataset's card says of how to read its files."""
    usual = type(config)()
    names = (field.name for field in dataclasses.fields(config) if field.name not in _NOT_OPTIONS)
    return {name: getattr(config, name) for name in names if getattr(config, name) != getattr(usual, name)}
