"""Tools that call the order service through httpx2. They get the `Shop` from `ctx.deps`."""

from dataclasses import dataclass
from datetime import date
from typing import Annotated, Any, Literal, Self

import httpx2
from pydantic import Field
from typing_extensions import TypedDict

from sureloop import Context, Denied, NotFound, ToolError, Unavailable, tool
from sureloop.demos.orders.service import OrderService

ORDER_ID = "[A-Z]-[0-9]{3}"
TIMEOUT = httpx2.Timeout(connect=1.0, read=1.5, write=1.0, pool=0.5)

OrderId = Annotated[str, Field(pattern=f"^{ORDER_ID}$")]
Status = Literal["processing", "shipped", "delivered"]


@dataclass(frozen=True)
class Shop:
    service: OrderService
    http: httpx2.Client

    @classmethod
    def connect(cls, service: OrderService, timeout: httpx2.Timeout = TIMEOUT) -> Self:
        # The service is on loopback, so no proxy from the environment applies.
        return cls(service, httpx2.Client(base_url=service.url, timeout=timeout, trust_env=False))

    def close(self) -> None:
        self.http.close()
        self.service.close()


class OrderStatus(TypedDict):
    order_id: OrderId
    status: Status
    delivery_date: date | None


def signed_in(ctx: Context, args: Any) -> bool:
    return ctx.user is not None


@tool(effect="read", permit=signed_in, timeout=10, retries=2)
def order_status(ctx: Context, order_id: OrderId) -> OrderStatus:
    """Look up the status of one of the user's orders."""
    order = _request(ctx, "GET", f"/orders/{order_id}")
    if order.get("id") != order_id or order.get("owner") != ctx.user:
        raise ToolError("The order service sent the wrong record.")
    # The address, the card and the free-text note stay here. The runtime checks the rest against
    # the return type.
    return OrderStatus(
        order_id=order_id, status=order.get("status"), delivery_date=order.get("delivery_date")
    )


@tool(effect="idempotent", permit=signed_in, timeout=10, retries=2)
def change_address(
    ctx: Context, order_id: OrderId, address: Annotated[str, Field(min_length=5, max_length=200)]
) -> str:
    """Change the delivery address of one of the user's orders."""
    path, key = f"/orders/{order_id}/address", {"Idempotency-Key": ctx.key}
    _request(ctx, "PUT", path, json={"address": address}, headers=key)
    return f"The address of {order_id} was changed."


def _request(ctx: Context, method: str, path: str, **options: Any) -> Any:
    """Raise one of Sureloop's errors only when it is certain that nothing changed."""
    shop: Shop = ctx.deps
    try:
        response = shop.http.request(method, path, params={"user": ctx.user}, **options)
    except httpx2.TransportError as error:
        unsent = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.PoolTimeout)
        if unsent or method == "GET":
            raise Unavailable("The order service did not answer.") from None
        raise  # The change may have been made. The runtime asks again, with the same key.
    match response.status_code:
        case 403:
            raise Denied("That order belongs to someone else.")
        case 404:
            raise NotFound("There is no such order.")
        case 409:
            raise ToolError("The order has left the warehouse, so its address is fixed.")
        case code if code == 429 or (code >= 500 and method == "GET"):
            raise Unavailable("The order service is having trouble.")
    return response.raise_for_status().json()
