"""A blocking host that makes an event loop for each request."""

import asyncio
import gc
import weakref

import pytest

from sureloop import Agent
from sureloop.testing import Scripted, StandIn


def loops_kept(agent, requests, close):
    loops = weakref.WeakSet()
    for _ in range(requests):
        loops.add(loop := asyncio.new_event_loop())
        assert loop.run_until_complete(agent.run("go")).output == "Done."
        if close:
            loop.close()
    del loop
    gc.collect()
    return len(loops)


# The sockets of a loop that was closed without a shutdown are left to the garbage collector.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_closed_loops_do_not_pile_up_with_their_connections(store, caplog):
    with StandIn(then=lambda _: "Done.") as provider:
        agent = Agent("shop", model=provider.model("chat"), store=store)
        assert loops_kept(agent, 10, close=True) <= 2
        asyncio.run(agent.run("go"))  # This lets go of the last loop too.
        gc.collect()
    assert not caplog.records


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_loop_without_connections_is_not_kept_even_if_it_is_left_open():
    agent = Agent("shop", model=Scripted(*["Done."] * 10))
    assert loops_kept(agent, 10, close=False) <= 1
