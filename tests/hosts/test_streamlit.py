def test_tools_and_listeners_see_only_their_own_users_session(program):
    turns = [
        [["tea"], ["tea"], ["Added tea"], 1],
        [["gin"], ["gin"], ["Added gin"], 1],
        [["tea", "jam"], ["tea", "jam"], ["Added jam"], 2],
    ]
    assert program("streamlit_users.py") == {"run_sync": turns, "asyncio.run": turns}
