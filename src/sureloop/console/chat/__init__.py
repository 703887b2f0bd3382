"""Endpoints for chat front ends: AG-UI, and the UI message stream of Vercel's AI SDK.

A browser's thread is a conversation. The browser sends its whole history each time, but only the
new message, decisions and ids are read from it. Everything that is shown comes from the journal.

    bodies.py       reads what the browser sent
    thread.py       records it
    driver.py       drives the run for as long as the browser listens
    transcript.py   reads runs as messages
    reply.py        streams what the browser has not seen yet
    agui.py, vercel.py   the routes and the wire format of each protocol
"""

from fastapi import APIRouter

from sureloop.console import api
from sureloop.console.chat import agui, vercel

# The protocols have descriptions of their own, so they are left out of the API's.
router = APIRouter(
    prefix="/api/chat/{agent:path}", dependencies=api.router.dependencies, include_in_schema=False
)
router.include_router(agui.router)
router.include_router(vercel.router)
