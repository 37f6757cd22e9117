"""A field's schema, in TransferQueue's form: a dict with its dtype and the shapes of its rows."""

from collections.abc import Sequence
from typing import Any

from shoal.queue._protocol import Column

Schema = dict[str, Any]
_SHAPES = "per_sample_shapes"


def blank_schema(*, is_non_tensor: bool = False) -> Schema:
    return {"dtype": None, "shape": None, "is_nested": False, "is_non_tensor": is_non_tensor}


def schemas_of(columns: list[Column]) -> dict[str, Schema]:
    """A nested TensorDict is one field, and counts as an object."""
    return {column.field[0]: _schema_of(column) for column in columns}


def shapes_in(schema: Schema, rows: int) -> list[Any]:
    return list(schema.get(_SHAPES) or [schema.get("shape")] * rows)


def select_rows(schema: Schema, rows: Sequence[int]) -> Schema:
    shapes = schema.get(_SHAPES)
    return dict(schema) if shapes is None else {**schema, _SHAPES: [shapes[row] for row in rows]}


def join_rows(parts: list[tuple[Schema, int]]) -> Schema:
    """Each part is a schema with its number of rows."""
    first = parts[0][0]
    if all(schema.get(_SHAPES) is None and schema.get("shape") == first.get("shape") for schema, _ in parts):
        return dict(first)
    shapes = [shape for schema, rows in parts for shape in shapes_in(schema, rows)]
    return {**first, "shape": None, "is_nested": True, _SHAPES: shapes}


def _schema_of(column: Column) -> Schema:
    import torch

    kind, ragged = column.kind, column.kind.ragged - 1
    if kind.layout == "object" or len(column.field) > 1:
        return blank_schema(is_non_tensor=True)
    schema = blank_schema() | {"dtype": getattr(torch, kind.dtype, None)}
    if column.shapes is None:
        return schema | {"shape": torch.Size(kind.shape or (1,))}
    # The ragged dimension is stored first, in the place of the one that it was swapped with.
    shapes = [(one[ragged], *one[1:ragged], one[0], *one[ragged + 1 :]) if ragged else one for one in column.shapes]
    return schema | {"is_nested": True, _SHAPES: shapes}
