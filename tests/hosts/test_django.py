import pytest


def test_tools_use_the_orm_and_the_requests_locale_in_every_kind_of_view(program):
    seen = program("django_site.py", "views")
    assert seen == {"results": [["Asia/Tokyo fr"] * 2] * 4, "notes": 8}


def test_a_plain_listener_uses_the_orm(program):
    seen = program("django_site.py", "listeners")
    assert seen["heard"] == seen["events"] and seen["heard"][-1] == "Answered"


@pytest.mark.postgres
def test_writes_go_on_after_the_database_drops_connections(program, postgres_url):
    seen = program("django_site.py", "dropped_connections", postgres_url)
    assert seen["outcomes"] == ["ok"] * 16 and seen["notes"] == 16
    assert seen["dropped"] >= 4


@pytest.mark.postgres
def test_a_run_leaves_no_connection_open(program, postgres_url):
    assert program("django_site.py", "connections_left", postgres_url) == {"left": 0, "notes": 10}
