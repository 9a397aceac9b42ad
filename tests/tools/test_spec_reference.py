import re

import pytest

from shardwright.api import crd
from shardwright.errors import ShardwrightError
from tests.support.manifests import ROOT
from tools import spec_reference

PAGE = (ROOT / "docs" / "spec.md").read_text()


def descriptions(schema):
    for field in schema.get("items", schema).get("properties", {}).values():
        yield field["description"]
        yield from descriptions(field)


def test_the_page_is_what_the_types_generate():
    assert spec_reference.render(PAGE) == PAGE, "run make crd"


def test_an_edited_table_is_made_anew_and_edited_prose_is_kept():
    row = "| `headroomPercent` |"
    assert row in PAGE
    assert spec_reference.render("A word.\n" + PAGE.replace(row, "| `other` |")) == "A word.\n" + PAGE


def test_every_field_is_described():
    schema = crd.definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    plain = PAGE.replace("`", "")
    assert [text for part in schema["properties"].values() for text in descriptions(part) if text not in plain] == []


def test_rows_give_bounds_and_defaults():
    assert "| `headroomPercent` | integer, 0 to 90 | `10` |" in PAGE
    assert "| `cacheTokens` | integer, 0 to 16,777,216 | `0` |" in PAGE
    assert "| `source` | up to 4,096 characters | required |" in PAGE
    assert "| `minimum` | `Full`, `Int8`, `Int4` | `Int4` |" in PAGE


def test_every_link_within_the_page_has_its_heading():
    headings = {re.sub(r"[^\w-]", "", text.lower().replace(" ", "-")) for text in re.findall("^#+ (.+)", PAGE, re.M)}
    assert {"statusplan", "specmodel"} <= set(re.findall(r"\]\(#(.+?)\)", PAGE)) <= headings


def test_a_page_that_lost_a_mark_is_refused():
    with pytest.raises(ShardwrightError, match=r"add the lines .* end of status"):
        spec_reference.render(PAGE.replace("<!-- end of status -->", ""))
