"""Results as people return them."""

import dataclasses
import itertools
import math
import sqlite3
from typing import Any, TypedDict

import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel, ConfigDict, Field

from sureloop import Agent, File, UsageError, tool
from sureloop.testing import Scripted, call


def returned(value, kind=Any):
    @tool(effect="read")
    def get() -> kind:
        return value

    return Agent("a", model=Scripted(call("get"), "end"), tools=[get]).run_sync("go").calls[0]


class Aliased(BaseModel):
    order_id: int = Field(alias="orderId")


class ByName(Aliased):
    model_config = ConfigDict(serialize_by_alias=False)


class Row(TypedDict):
    id: int


class Stats(BaseModel):
    mean: float
    extra: Any = None


@dataclasses.dataclass(frozen=True)
class Page:
    rows: list[Row]
    total: int


class Opaque:
    pass


TABLE = pd.DataFrame({"city": ["Oslo", "Rome"], "sales": [1, None], "n": [2**60 + 1, 3]})
ROWS = [{"city": "Oslo", "sales": 1.0, "n": 2**60 + 1}, {"city": "Rome", "sales": None, "n": 3}]
TIMES = pd.DataFrame({"at": pd.to_datetime(["2027-01-04", None])})


@pytest.mark.parametrize(
    ("value", "kind", "expected"),
    [
        (TABLE, Any, ROWS),
        (TABLE, pd.DataFrame, ROWS),
        (TABLE, "pandas.DataFrame", ROWS),
        ({"rows": TABLE.set_index("city")}, dict, {"rows": ROWS}),
        (TABLE.groupby("city")["n"].count(), pd.Series, {"Oslo": 1, "Rome": 1}),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), Any, [{"a": 1, "a.1": 2}]),
        (TIMES, Any, [{"at": "2027-01-04T00:00:00"}, {"at": None}]),
        ({"n": np.int64(3), "ok": np.True_}, dict, {"n": 3, "ok": True}),
        ({np.int64(3): np.float32(0.1)}, Any, {"3": 0.1}),
        ({"n": np.int64(2**60 + 1)}, dict[str, int], {"n": 2**60 + 1}),
        (np.eye(2, dtype=int), np.ndarray, [[1, 0], [0, 1]]),
        ([np.datetime64("2027-01-04")], Any, ["2027-01-04"]),
        (Aliased(orderId=1), Aliased, {"orderId": 1}),
        (ByName(orderId=1), ByName, {"order_id": 1}),
        ([ByName(orderId=1)], Any, [{"order_id": 1}]),
        ({"id": 1, "card": "4242"}, Row, {"id": 1}),
        ({"most": math.inf}, dict, {"most": "Infinity"}),
        (Stats(mean=math.nan, extra=np.int64(1)), Stats, {"mean": "NaN", "extra": 1}),
        (Stats(mean=1, extra=[-math.inf]), Stats, {"mean": 1, "extra": ["-Infinity"]}),
        ({"a": 1, "b": Opaque()}, dict, {"a": 1, "b": "<Opaque, which JSON cannot hold>"}),
        ({"a": 1, "b": b"\xff"}, dict, {"a": 1, "b": "<1 bytes of binary data, left out>"}),
        ({"a": 1}.keys(), Any, ["a"]),
        (map(str, [1]), Any, ["1"]),
    ],
)
def test_the_model_gets_the_data(value, kind, expected):
    made = returned(value, kind)
    assert (made.outcome, made.result) == ("ok", expected), made.detail


def test_database_rows_keep_their_column_names():
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    assert returned(database.execute("select 1 as n").fetchall()).result == [{"n": 1}]
    database.close()


@pytest.mark.parametrize("value", [Opaque(), itertools.count()])
def test_a_result_with_no_data_or_no_end_is_bad_output(value):
    assert returned(value).outcome == "bad_output"


def test_a_return_type_with_no_data_is_refused():
    with pytest.raises(UsageError, match="return type"):
        returned(None, Opaque)


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda rows: rows, list[Row]),
        (lambda rows: Page(rows, len(rows)), Page),
        (pd.DataFrame, Any),
        (lambda rows: str(rows).replace("'id': ", '"id":'), str),
    ],
)
def test_an_oversized_result_keeps_both_ends(make, kind):
    result = returned(make([{"id": n} for n in range(300_000)]), kind).result
    assert len(result) < 1_000_100
    assert '{"id":0}' in result[:30]
    assert '{"id":299999}' in result[-40:]
    assert "[shortened: " in result[499_900:500_100]


def test_a_result_that_fits_once_its_type_has_dropped_fields_is_whole():
    rows = [{"id": n, "raw": "x" * 1000} for n in range(3000)]
    assert returned(rows, list[Row]).result == [{"id": n} for n in range(3000)]


SCAN = File(b"\x89PNG\xff", "image/png", "scan.png")
DESCRIBED = {"file": "scan.png", "media_type": "image/png", "bytes": 5}


class Receipt(BaseModel):
    scan: File


@pytest.mark.parametrize(
    ("value", "kind", "expected"),
    [
        (SCAN, File, DESCRIBED),
        (["Here.", SCAN], Any, ["Here.", DESCRIBED]),
        (Receipt(scan=SCAN), Receipt, {"scan": DESCRIBED}),
        ({"scan": SCAN}, Receipt, {"scan": DESCRIBED}),
        ({"id": 1, "scan": SCAN}, Row, {"id": 1}),
    ],
)
def test_a_file_is_set_aside_and_described(value, kind, expected):
    @tool(effect="read")
    def get() -> kind: ...

    files = []
    assert get.result_type.as_json(value, files) == expected
    assert files == ([] if kind is Row else [SCAN])
