"""The `kv_` functions, which work on rows by key in the queue of `init`."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from shoal.errors import ConfigError, DataError
from shoal.queue._checks import key_list, path_of
from shoal.queue._client import async_version, key_names
from shoal.queue._transfer_queue.client import DataParser, put_by_keys
from shoal.queue._transfer_queue.kv_meta import KVBatchMeta
from shoal.queue._transfer_queue.session import get_client

if TYPE_CHECKING:
    from tensordict import TensorDict

_log = logging.getLogger("shoal")


def kv_put(
    key: str,
    partition_id: str,
    fields: "TensorDict | Mapping[str, Any] | None" = None,
    tag: Mapping[str, Any] | None = None,
    data_parser: DataParser | None = None,
) -> KVBatchMeta:
    """Put one row under a key, or add to its fields and tags.

    `fields` is a TensorDict of one row, or a dict of that row's values, which have no dimension for rows.
    """
    if isinstance(fields, dict):
        fields = {name: _one_row(name, value) for name, value in fields.items()}
    return kv_batch_put([key], partition_id, fields, None if tag is None else [tag], data_parser)


def kv_batch_put(
    keys: Iterable[str],
    partition_id: str,
    fields: "TensorDict | None" = None,
    tags: Sequence[Mapping[str, Any]] | None = None,
    data_parser: DataParser | None = None,
) -> KVBatchMeta:
    """Put a row under each key, or add to its fields and tags. Give `fields`, `tags` or both.

    Returns:
        A meta with all the rows' tags, and with every field that they all have now.
    """
    if fields is None and tags is None:
        raise ConfigError("Give at least one of fields and tags, since there is nothing to put otherwise.")
    if not (names := key_names(keys)):
        raise DataError("keys is an empty list. Give at least one key.")
    meta = put_by_keys(get_client(), names, partition_id, fields, tags, data_parser)
    return KVBatchMeta(names, meta.tags, partition_id, meta.field_names)


def kv_batch_get(
    keys: str | Iterable[str], partition_id: str, select_fields: str | Iterable[str] | None = None
) -> "TensorDict":
    """Read the row of each key, with the fields that they all have, or with those of them that are selected.

    Unknown keys, and selected fields that some row lacks, are left out with a warning. If no key is known, or the rows
    have no field in common, it raises `DataError`.
    """
    client = get_client()
    if not (meta := client.kv_retrieve_meta(keys, partition_id)):
        raise DataError(f"These keys or partition were not found: {keys!r:.200} in {partition_id!r}.")
    if not meta.is_ready:
        raise DataError(f"The fields of {keys!r:.200} are not ready: there is none that all these rows have.")
    if select_fields is not None:
        meta = meta.select_fields(wanted := key_list(select_fields))
        if missing := [name for name in wanted if path_of(name)[0] not in meta.field_names]:
            _log.warning("Not all these rows of %r have %s, so that is left out.", partition_id, missing)
    return client.get_data(meta)


def kv_batch_get_by_meta(meta: KVBatchMeta, select_fields: str | Iterable[str] | None = None) -> "TensorDict":
    """Read the meta's rows, with its fields or with those of them that are selected."""
    if meta.partition_id is None:
        raise ConfigError("This KVBatchMeta has no partition_id, so its keys cannot be found.")
    fields = meta.fields if select_fields is None else key_list(select_fields)
    if missing := [name for name in fields or () if name not in (meta.fields or ())]:
        raise ConfigError(f"select_fields has {missing}, which were not found among the meta's fields, {meta.fields}.")
    return kv_batch_get(meta.keys, meta.partition_id, fields)


def kv_list(partition_id: str | None = None) -> dict[str, dict[str, Any]]:
    """Return the keys with their tags, by partition: for this one if it exists, or with None for all."""
    return get_client().kv_list(partition_id)


def kv_clear(keys: str | Iterable[str], partition_id: str) -> None:
    """Remove the rows of these keys. An unknown key is skipped, with a warning."""
    client = get_client()
    client.clear_samples(client.kv_retrieve_meta(keys, partition_id))


async_kv_put = async_version(kv_put)
async_kv_batch_put = async_version(kv_batch_put)
async_kv_batch_get = async_version(kv_batch_get)
async_kv_batch_get_by_meta = async_version(kv_batch_get_by_meta)
async_kv_list = async_version(kv_list)
async_kv_clear = async_version(kv_clear)


def _one_row(name: str, value: Any) -> Any:
    import torch

    if not isinstance(value, torch.Tensor):
        return [value]
    if value.is_nested:
        raise DataError(f"The field {name!r} is a nested tensor, which has several rows. Use kv_batch_put.")
    return value[None]
