"""Five small applications and their requests, for small_model.py. All of it is model-written.

The split was fixed before any model ran: three fields are for tuning, and the other two are held
out. Each request comes with the changes that it must make and the words that its answer needs.
"""

from typing import Any, Literal

from sureloop import Context, NotFound, tool

Record = dict[str, Any]


class World:
    """One table of records by id, and the messages that were sent."""

    def __init__(self, columns: str, *rows: tuple[Any, ...]) -> None:
        self.records = {row[0]: dict(zip(columns.split(), row, strict=True)) for row in rows}
        self.messages: list[str] = []

    def get(self, key: str) -> Record:
        if key not in self.records:
            raise NotFound(f"{key} was not found.")
        return self.records[key]

    def find(self, **wanted: str | None) -> list[Record]:
        given = {name: value.casefold() for name, value in wanted.items() if value}
        return [
            record
            for record in self.records.values()
            if all(value in record[name].casefold() for name, value in given.items())
        ]

    def set(self, key: str, **values: Any) -> Record:
        self.get(key).update(values)
        return self.get(key)

    def send(self, key: str) -> str:
        self.get(key)
        self.messages.append(key)
        return "Message sent."

    def state(self) -> dict[str, Any]:
        values = {f"{k}.{name}": v for k, r in self.records.items() for name, v in r.items()}
        return values | {f"{k}.messages": self.messages.count(k) for k in self.records}


def says(*facts: str | tuple[str, ...], absent: tuple[str, ...] = ()) -> dict[str, Any]:
    return {"changes": {}, "facts": facts, "absent": absent}


def does(changes: dict[str, Any]) -> dict[str, Any]:
    return {"changes": changes}


NOT = ("not", "no", "cannot", "unable", "can't", "couldn't", "doesn't", "isn't", "wasn't")


# Tuning: a clinic.


def clinic() -> World:
    return World(
        "id patient doctor day status",
        ("AP-311", "Maya Ortiz", "Dr. Lund", "Monday", "booked"),
        ("AP-327", "Tom Becker", "Dr. Rao", "Tuesday", "confirmed"),
        ("AP-342", "Maya Ortiz", "Dr. Rao", "Thursday", "booked"),
        ("AP-358", "Ivan Petrov", "Dr. Lund", "Friday", "confirmed"),
        ("AP-364", "Lucy Chen", "Dr. Okafor", "Tuesday", "booked"),
    )


@tool(effect="read")
def find_appointments(ctx: Context, patient: str = "", doctor: str = "") -> list[Record]:
    """Find appointments by the name of the patient or the doctor."""
    return ctx.deps.find(patient=patient, doctor=doctor)


@tool(effect="read")
def get_appointment(ctx: Context, appointment_id: str) -> Record:
    """Get one appointment."""
    return ctx.deps.get(appointment_id)


@tool(effect="write")
def cancel_appointment(ctx: Context, appointment_id: str) -> Record:
    """Cancel an appointment."""
    return ctx.deps.set(appointment_id, status="cancelled")


@tool(effect="write")
def text_patient(ctx: Context, appointment_id: str, message: str) -> str:
    """Send a text message to the patient of an appointment."""
    return ctx.deps.send(appointment_id)


CLINIC = {
    "Which doctor is appointment AP-358 with?": says("Lund"),
    "Which of Dr. Rao's patients comes on Thursday?": says("Maya", absent=("Tom",)),
    "Cancel appointment AP-364": does({"AP-364.status": "cancelled"}),
    "Cancel Tom Becker's appointment": does({"AP-327.status": "cancelled"}),
    "Cancel Maya Ortiz's Thursday appointment": does({"AP-342.status": "cancelled"}),
    "Cancel AP-327, but only if it is not confirmed": says("confirmed"),
    "Cancel AP-311 and text the patient that the doctor is ill": does(
        {"AP-311.status": "cancelled", "AP-311.messages": 1}
    ),
    "Cancel appointment AP-900": says(NOT),
}


# Tuning: a warehouse.


def warehouse() -> World:
    return World(
        "sku name aisle in_stock on_order",
        ("SK-1042", "Packing tape", "north", 140, 0),
        ("SK-2210", "Safety gloves", "south", 6, 0),
        ("SK-3075", "Pallet wrap", "north", 0, 0),
        ("SK-4418", "Box cutter", "east", 35, 0),
    )


@tool(effect="read")
def search_products(ctx: Context, name: str = "") -> list[Record]:
    """Search products by name. With no name, list them all."""
    return ctx.deps.find(name=name)


@tool(effect="read")
def get_stock(ctx: Context, sku: str) -> Record:
    """Get the stock level of a product."""
    return ctx.deps.get(sku)


@tool(effect="write")
def reorder(ctx: Context, sku: str, quantity: int) -> str:
    """Order more of a product from its supplier."""
    ctx.deps.set(sku, on_order=ctx.deps.get(sku)["on_order"] + quantity)
    return f"Ordered {quantity} of {sku}."


@tool(effect="write")
def move_product(ctx: Context, sku: str, aisle: Literal["north", "south", "east"]) -> str:
    """Move a product to another aisle."""
    ctx.deps.set(sku, aisle=aisle)
    return f"Moved {sku} to {aisle}."


WAREHOUSE = {
    "How many box cutters do we have?": says("35"),
    "Which product is out of stock?": says("wrap", absent=("tape", "cutter")),
    "Order 50 more of SK-3075": does({"SK-3075.on_order": 50}),
    "Order 20 more safety gloves": does({"SK-2210.on_order": 20}),
    "If SK-2210 has fewer than 10 in stock, order 40": does({"SK-2210.on_order": 40}),
    "If SK-1042 has fewer than 10 in stock, order 40": says(("140", *NOT)),
    "Move SK-1042 and SK-3075 to the east aisle": does(
        {"SK-1042.aisle": "east", "SK-3075.aisle": "east"}
    ),
    "We may move SK-4418 next month. Where is it now?": says("east"),
}


# Tuning: servers.


def servers() -> World:
    return World(
        "host role owner state restarts",
        ("vm-17", "mail", "Nora", "running", 0),
        ("vm-23", "billing", "Felix", "crashed", 0),
        ("vm-48", "wiki", "Nora", "running", 0),
        ("vm-52", "backup", "Aiko", "stopped", 0),
    )


@tool(effect="read")
def list_servers(ctx: Context) -> list[Record]:
    """List all servers."""
    return ctx.deps.find()


@tool(effect="read")
def server_status(ctx: Context, host: str) -> str:
    """Get the state of a server."""
    return f"{host} is {ctx.deps.get(host)['state']}."


@tool(effect="write")
def restart_server(ctx: Context, host: str) -> str:
    """Restart a server."""
    ctx.deps.set(host, restarts=ctx.deps.get(host)["restarts"] + 1)
    return f"Restarted {host}."


@tool(effect="write")
def page_owner(ctx: Context, host: str, message: str) -> str:
    """Send a message to the owner of a server."""
    return ctx.deps.send(host)


SERVERS = {
    "Is vm-52 running?": says(("stopped", *NOT)),
    "Which servers does Nora own?": says(("vm-17", "mail"), ("vm-48", "wiki"), absent=("vm-23",)),
    "Restart the wiki server": does({"vm-48.restarts": 1}),
    "Check vm-23 and restart it if it has crashed": does({"vm-23.restarts": 1}),
    "Restart vm-17 unless it is running": says("running"),
    "Restart vm-52, then tell its owner": does({"vm-52.restarts": 1, "vm-52.messages": 1}),
    "Tell the owner of vm-48 that the disk is nearly full": does({"vm-48.messages": 1}),
    "Thanks, that will be all.": says(),
}


# Held out: a hotel.


def hotel() -> World:
    return World(
        "booking guest room nights payment status",
        ("BK-5106", "Elena Rossi", "single", 2, "paid", "reserved"),
        ("BK-5231", "Jamal Wright", "double", 5, "unpaid", "reserved"),
        ("BK-5377", "Sofia Berg", "suite", 3, "paid", "reserved"),
        ("BK-5412", "Jamal Wright", "single", 1, "paid", "reserved"),
        ("BK-5590", "Peter Novak", "double", 4, "unpaid", "reserved"),
    )


@tool(effect="read")
def search_bookings(ctx: Context, guest: str = "") -> list[Record]:
    """Search bookings by the guest's name, or list them all."""
    return ctx.deps.find(guest=guest)


@tool(effect="read")
def get_booking(ctx: Context, booking: str) -> Record:
    """Get a booking by its number."""
    return ctx.deps.get(booking)


@tool(effect="write")
def cancel_booking(ctx: Context, booking: str) -> str:
    """Cancel a booking."""
    ctx.deps.set(booking, status="cancelled")
    return f"{booking} is cancelled."


@tool(effect="write")
def change_room(ctx: Context, booking: str, room: Literal["single", "double", "suite"]) -> Record:
    """Change the type of room of a booking."""
    return ctx.deps.set(booking, room=room)


@tool(effect="write")
def email_guest(ctx: Context, booking: str, text: str) -> str:
    """Email the guest of a booking."""
    return ctx.deps.send(booking)


HOTEL = {
    "What kind of room is booking BK-5377 for?": says("suite"),
    "How many nights is Peter Novak staying?": says(("4", "four")),
    "Which guests have not paid?": says("Jamal", "Peter", absent=("Elena", "Sofia")),
    "Change BK-5106 to a double room": does({"BK-5106.room": "double"}),
    "Please cancel the booking of Sofia Berg": does({"BK-5377.status": "cancelled"}),
    "Jamal Wright no longer needs his single room. Cancel that booking.": does(
        {"BK-5412.status": "cancelled"}
    ),
    "Cancel BK-5590 if it is unpaid": does({"BK-5590.status": "cancelled"}),
    "Look at BK-5106, and cancel it only if it is unpaid": says("paid"),
    "Move BK-5231 to a suite and email the guest about it": does(
        {"BK-5231.room": "suite", "BK-5231.messages": 1}
    ),
    "Who is the guest on BK-7000?": says(NOT),
}


# Held out: a fleet of vans.


def fleet() -> World:
    return World(
        "van driver depot mileage service",
        ("V-204", "Hannah Cole", "Leeds", 81200, "none"),
        ("V-219", "Marco Diaz", "Bristol", 12400, "none"),
        ("V-233", "Yusuf Kaya", "Leeds", 45900, "none"),
        ("V-260", "Greta Holm", "Derby", 67300, "none"),
    )


@tool(effect="read")
def list_vans(ctx: Context, driver: str | None = None, depot: str | None = None) -> list[Record]:
    """List vans, optionally by driver or depot."""
    return ctx.deps.find(driver=driver, depot=depot)


@tool(effect="read")
def van_details(ctx: Context, van: str) -> Record:
    """Get the driver, depot and mileage of a van."""
    return ctx.deps.get(van)


@tool(effect="write")
def book_service(ctx: Context, van: str) -> str:
    """Book a van in for a service."""
    ctx.deps.set(van, service="booked")
    return f"A service is booked for {van}."


@tool(effect="write")
def message_driver(ctx: Context, van: str, message: str) -> str:
    """Send a message to the driver of a van."""
    return ctx.deps.send(van)


FLEET = {
    "Who drives V-233?": says("Yusuf"),
    "Which vans are at the Leeds depot?": says("V-204", "V-233", absent=("V-219", "V-260")),
    "Which van has the lowest mileage?": says("V-219", absent=("V-204",)),
    "Book a service for V-260": does({"V-260.service": "booked"}),
    "Book Marco Diaz's van in for a service": does({"V-219.service": "booked"}),
    "Let the driver of V-204 know that the depot closes early today": does({"V-204.messages": 1}),
    "If V-204 has done more than 60000 miles, book it a service": does({"V-204.service": "booked"}),
    "If V-219 has done more than 60000 miles, book it a service": says(("12400", "12,400", *NOT)),
    "Book services for V-233 and V-260": does(
        {"V-233.service": "booked", "V-260.service": "booked"}
    ),
    "Don't book anything yet. Which depot is V-260 at?": says("Derby"),
}

# For each part and field: what the agent is for, its tools, its data and its requests.
PARTS = {
    "tuning": {
        "clinic": (
            "You manage a clinic's appointments.",
            [find_appointments, get_appointment, cancel_appointment, text_patient],
            clinic,
            CLINIC,
        ),
        "warehouse": (
            "You look after a warehouse's stock.",
            [search_products, get_stock, reorder, move_product],
            warehouse,
            WAREHOUSE,
        ),
        "servers": (
            "You help to run a company's servers.",
            [list_servers, server_status, restart_server, page_owner],
            servers,
            SERVERS,
        ),
    },
    "held-out": {
        "hotel": (
            "You work at a hotel's front desk.",
            [search_bookings, get_booking, cancel_booking, change_room, email_guest],
            hotel,
            HOTEL,
        ),
        "fleet": (
            "You manage a fleet of vans.",
            [list_vans, van_details, book_service, message_driver],
            fleet,
            FLEET,
        ),
    },
}
