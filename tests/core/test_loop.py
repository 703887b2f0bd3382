from sureloop import Agent
from sureloop.testing import Scripted


def test_a_run_answers(store):
    assert Agent("a", model=Scripted("hi"), store=store).run_sync("hello").output == "hi"
