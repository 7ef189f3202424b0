from dataclasses import dataclass, field
from typing import Annotated, Literal

import numpy as np
import pytest
from pydantic import Field

from gemd_plugin.schemas import as_entries, number, validated, whole, without_numpy


@dataclass(frozen=True)
class Inner:
    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    share: Annotated[float, number(gt=0, lt=1)] = 0.5

    def __post_init__(self):
        if self.share == 0.25:
            raise ValueError("A quarter is too little.")


@dataclass(frozen=True)
class Outer:
    count: Annotated[int, whole(1, 9)] | None
    kind: Literal["linear", "cosine"] = "linear"
    sizes: list[Annotated[int, whole(0)]] = field(default_factory=list)
    weights: dict[str, Annotated[float, number()]] = field(default_factory=dict)
    either: Annotated[int, whole()] | str = 0
    part: Annotated[Inner | None, Field(alias="inner")] = None


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"count": True}, "count must be a whole number from 1 to 9, or null, not True."),
        ({"count": 10}, "count must be a whole number from 1 to 9, or null, not 10."),
        ({"kind": "cosin"}, "kind must be one of linear, cosine, not 'cosin'. Did you mean 'cosine'?"),
        ({"sizes": [1, 2.0]}, "each of sizes must be a whole number of at least 0, not 2.0."),
        ({"sizes": 3}, "sizes must be a list such as [40, 80], not 3."),
        ({"weights": {"a": float("nan")}}, "weights.a must be a number, not nan."),
        ({"either": 1.5}, "either must be a whole number or text, not 1.5."),
        ({"inner": {"share": 1}}, "inner.share must be a number above 0 and below 1, not 1."),
        ({"inner": {"shar": 1}}, "Unknown key of inner 'shar'. Did you mean 'share'? Choose from: share."),
        ({"inner": {"share": 0.25}}, "A quarter is too little."),
    ],
)
def test_a_bad_value_gets_one_plain_sentence(values, message):
    with pytest.raises(ValueError) as error:
        validated(Outer, {"count": 1} | values)
    assert str(error.value) == message and type(error.value) is ValueError


def test_a_missing_key_and_a_wrong_kind_of_content_are_named():
    with pytest.raises(ValueError, match="count is missing"):
        validated(Outer, {})
    with pytest.raises(ValueError, match="The content must be a mapping"):
        validated(Outer, [1])


def test_a_record_is_written_as_it_is_read():
    record = validated(Outer, {"count": 2, "inner": {}, "later": "ignored"})
    assert record == Outer(2, part=Inner()) == validated(Outer, as_entries(record))


def test_numpys_scalars_become_pythons():
    values = without_numpy({"a": [np.int64(1), (np.float32(0.5), np.True_)], "b": Outer(np.uint8(2))})
    assert repr(values) == repr({"a": [1, (0.5, True)], "b": Outer(2)})
    assert type(as_entries(Outer(np.int64(2)))["count"]) is int
