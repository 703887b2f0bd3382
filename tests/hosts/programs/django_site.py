"""A Django site whose tools use the ORM. Usage: django_site.py SCENARIO [POSTGRES_URL]"""

import asyncio
import gc
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import django
from django.conf import settings
from django.db import connection, models
from django.http import JsonResponse
from django.test import AsyncClient, Client
from django.urls import path
from django.utils import timezone, translation

from sureloop import Agent, tool
from sureloop.models import call
from sureloop.testing import Scripted

database = {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}
if sys.argv[2:]:
    url = urlsplit(sys.argv[2])
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": url.path[1:], "PORT": url.port}
    database |= {"HOST": url.hostname, "USER": url.username, "PASSWORD": url.password}
    database["OPTIONS"] = {"application_name": "site"}
settings.configure(
    DATABASES={"default": database | {"CONN_MAX_AGE": None}},
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["testserver"],
    MIDDLEWARE=["django.middleware.common.CommonMiddleware"],
)
django.setup()


class Note(models.Model):
    text = models.TextField()

    class Meta:
        app_label = "site"


def locale():
    return f"{timezone.get_current_timezone_name()} {translation.get_language()}"


@tool(effect="write", approval=False)
def note(text: str) -> str:
    """Save a note."""
    Note.objects.create(text=text)
    return locale()


@tool(effect="write", approval=False)
async def async_note(text: str) -> str:
    """Save a note."""
    await Note.objects.acreate(text=text)
    return locale()


def agent(*steps, **parts):
    return Agent("site", model=Scripted(*steps, "Done."), tools=[note, async_note], **parts)


def both(text):
    return [call("note", text=text), call("async_note", text=text)]


def sync_view(request):
    with timezone.override("Asia/Tokyo"), translation.override("fr"):
        return JsonResponse([c.result for c in agent(both("a")).run_sync("Go").calls], safe=False)


async def async_view(request):
    with timezone.override("Asia/Tokyo"), translation.override("fr"):
        run = await agent(both("a")).run("Go")
    return JsonResponse([c.result for c in run.calls], safe=False)


urlpatterns = [path("sync", sync_view), path("async", async_view)]


def views():
    async def over_asgi():
        return [(await AsyncClient().get(url)).json() for url in ("/sync", "/async")]

    results = [Client().get(url).json() for url in ("/sync", "/async")] + asyncio.run(over_asgi())
    return {"results": results, "notes": Note.objects.count()}


def listeners():
    def record(event):
        Note.objects.create(text=event.type)

    run = agent(on_event=record).run_sync("Go")
    heard = list(Note.objects.order_by("id").values_list("text", flat=True))
    return {"heard": heard, "events": [event.type for event in run.events]}


def other_connections(action="pid"):
    with connection.cursor() as cursor:
        cursor.execute(
            f"SELECT {action} FROM pg_stat_activity WHERE application_name = 'site' "
            "AND datname = current_database() AND pid <> pg_backend_pid()"
        )
        return len(cursor.fetchall())


def dropped_connections():
    dropped, admin = [], ThreadPoolExecutor(1)

    def drop():
        return admin.submit(other_connections, "pg_terminate_backend(pid, 30000)").result()

    def drop_then_write(request):
        dropped.append(drop())
        return both("after")

    outcomes = []
    for _ in range(4):
        run = agent(both("before"), drop_then_write).run_sync("Go")
        outcomes += [c.outcome for c in run.calls]
        drop()
    connection.close()
    return {"outcomes": outcomes, "dropped": sum(dropped), "notes": Note.objects.count()}


def connections_left():
    gc.disable()  # Closing must not wait for the garbage collector.
    for _ in range(5):
        agent(both("a"), on_event=lambda event: Note.objects.count()).run_sync("Go").result()
    deadline = time.monotonic() + 30
    while (left := other_connections()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return {"left": left, "notes": Note.objects.count()}


with connection.schema_editor() as editor:
    editor.create_model(Note)
print(json.dumps(globals()[sys.argv[1]]()))
