"""Both ends of the bank's webhook, over real HTTP on loopback."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
from aiohttp import web

from sureloop import Agent, DecisionError, SureloopError
from sureloop.demos.payables.service import Books, dollars


def receiver(agent: Agent[Any], secret: str) -> web.Application:
    """Our end: it passes the bank's result to the call that waits for it."""

    async def settled(request: web.Request) -> web.Response:
        if not secrets.compare_digest(
            request.headers.get("Authorization", "").encode(), secret.encode()
        ):
            return web.Response(status=401)
        event = await request.json()
        try:
            await agent.complete(event["ref"], event["receipt"])
        except DecisionError:  # The call has another result already, and a retry would not help.
            return web.Response(status=409)
        except SureloopError:  # The bank will send it again.
            return web.Response(status=503)
        return web.Response(status=204)

    app = web.Application()
    app.router.add_post("/bank", settled)
    return app


async def settle_transfers(agent: Agent[Any]) -> None:
    """The bank's end: report each transfer that is under way to our webhook."""
    books: Books = agent.deps
    if not (sent := [each for each in books.transfers() if each["status"] == "sent"]):
        return
    secret = secrets.token_hex(16)
    async with (
        _listening(receiver(agent, secret)) as address,
        aiohttp.ClientSession(address, headers={"Authorization": secret}) as bank,
    ):
        for each in sent:
            receipt = f"Paid {dollars(each['cents'])} to {each['account']} for {each['invoice']}."
            event = {"ref": each["ref"], "receipt": receipt}
            async with bank.post("/bank", json=event) as response:
                if response.status in (204, 409):
                    books.mark_settled(each["ref"])


@asynccontextmanager
async def _listening(app: web.Application) -> AsyncIterator[str]:
    runner = web.AppRunner(app)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
