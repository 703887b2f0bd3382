"""Several users of one Streamlit app, whose tools keep a cart in `session_state`."""

import json
import os

os.environ["STREAMLIT_BROWSER_GATHER_USAGE_STATS"] = "false"

from streamlit.testing.v1 import AppTest


def app(how):
    import asyncio

    import streamlit as st

    from sureloop import Agent, tool
    from sureloop.models import call
    from sureloop.testing import Scripted

    @tool(effect="write", approval=False)
    def add(item: str) -> list[str]:
        """Add to the cart."""
        st.session_state.setdefault("cart", []).append(item)
        st.text(f"Added {item}")
        return st.session_state.cart

    @tool(effect="read")
    async def show() -> list[str]:
        """Show the cart."""
        await asyncio.sleep(0)
        return st.session_state.get("cart", [])

    def listen(event):
        st.session_state.heard = st.session_state.get("heard", set()) | {event.run_id}

    if item := st.chat_input():
        model = Scripted(call("add", item=item), call("show"), "Done.")
        agent = Agent("shop", model=model, tools=[add, show], on_event=listen)
        run = agent.run_sync(item) if how == "run_sync" else asyncio.run(agent.run(item))
        st.session_state.results = [each.result for each in run.calls]


def say(user, item):
    user.chat_input[0].set_value(item).run()
    assert not user.exception, user.exception
    state = user.session_state
    return [*state["results"], [text.value for text in user.text], len(state["heard"])]


seen = {}
for how in ("run_sync", "asyncio.run"):
    ann, bob = (AppTest.from_function(app, args=(how,), default_timeout=100).run() for _ in "ab")
    seen[how] = [say(ann, "tea"), say(bob, "gin"), say(ann, "jam")]
print(json.dumps(seen))
