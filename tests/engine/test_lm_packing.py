import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shoal._lm.packing import pack, unpack

# Two token values make shared prefixes common.
rows = st.lists(st.tuples(st.integers(0, 1), st.booleans()), min_size=1, max_size=8)


def example(ids, targets):
    return np.array(ids, dtype=np.int64), np.array([False, *targets[1:]], dtype=bool)


def test_a_shared_prefix_is_stored_once():
    batch = pack([example([5, 6, 7, 8, 9], [0, 0, 0, 1, 1]), example([5, 6, 3, 4, 1], [0, 0, 0, 1, 0])])

    assert batch.input_ids.tolist() == [5, 6, 7, 8, 3]
    assert batch.position_ids.tolist() == [0, 1, 2, 3, 2]
    assert batch.predictors.tolist() == [2, 3, 4]
    assert batch.labels.tolist() == [8, 9, 4]


def test_each_prompt_of_several_groups_is_stored_once():
    batch = pack([example([*prompt, last], [0, 0, 0, 1]) for prompt in ([1, 2, 3], [4, 5, 6]) for last in (7, 8)])

    assert batch.input_ids.tolist() == [1, 2, 3, 3, 4, 5, 6, 6]
    assert batch.position_ids.tolist() == [0, 1, 2, 2, 0, 1, 2, 2]
    assert batch.predictors.tolist() == [2, 3, 6, 7]


@given(st.lists(st.tuples(rows, st.integers(1, 3)), min_size=1, max_size=4))
def test_every_target_keeps_its_own_context(drawn):
    examples = [example(*zip(*row, strict=True)) for row, copies in drawn for _ in range(copies)]
    batch = pack(examples)

    for (ids, targets), row in zip(examples, unpack(batch), strict=True):
        found = [
            [*row.input_ids[: at + 1].tolist(), label]
            for at, label in zip(row.predictors.tolist(), row.labels.tolist(), strict=True)
        ]
        assert found == [ids[: at + 1].tolist() for at in np.flatnonzero(targets)]
    assert len(batch.predictors.unique()) == len(batch.labels)
