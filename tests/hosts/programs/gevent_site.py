"""A Django site for gunicorn's gevent worker. Each request is one approved write."""

import os
import threading
import time

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import JsonResponse
from django.urls import path
from django.utils.asyncio import async_unsafe

from sureloop import Agent, Context, tool
from sureloop.models import Planner, call

settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["127.0.0.1"])
arrived = []


@async_unsafe  # The guard that is on each of the ORM's queries.
def query():
    return "safe"


@tool(effect="write", timeout=100)
def meet(ctx: Context) -> str:
    """Wait until every request has come this far."""
    arrived.append(ctx.user)
    while len(arrived) < 8:
        time.sleep(0.01)
    return f"{ctx.user} {query()}"


def decide(request):
    return request.calls[0].result if request.calls else call("meet")


agent = Agent("site", model=Planner(decide), tools=[meet], store=os.environ["SURELOOP_STORE"])


def view(request, user):
    run = agent.run_sync("Go", user=user)
    run = agent.approve_sync(run.id, run.pending[0].id, by="boss")
    green = threading.get_ident.__module__.startswith("gevent")
    return JsonResponse({"output": run.result(), "view": query(), "green": green})


urlpatterns = [path("<user>", view)]
application = get_wsgi_application()
