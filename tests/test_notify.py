"""Notices to a real SMTP server and real webhook receivers, all on loopback."""

import email.policy
import json
import logging
import re
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from aiosmtpd.controller import Controller
from apprise import Apprise

from sureloop import Agent, SureloopError, UsageError, ask_person
from sureloop.notify import Notifier
from sureloop.testing import Scripted, call

SECRET = "s3cr3tT0k3n"
HOSTILE = (
    "<!channel> <@U123> <at>Boss</at> @everyone <@&42> #general &lt;!here&gt; &#64;here"
    " [pay](https://evil.test/x) <a href='//evil.test'>x</a> www.evil.test 10.1.2.3 ftp://evil"
    " mailto:eve@evil.test \\\\evil\\share\nBcc: eve@evil.test \u202e"
)
LIVE = re.compile(r"<[!@a]|@\w|#g|&lt|&#\d|\]\(|evil\.|//evil|\\\\evil|mailto:|10\.1|\nBcc|\u202e")


def waiting(question="Which account?"):
    model = Scripted(call("ask_person", question=question))
    agent = Agent("desk", model=model, tools=[ask_person], store=":memory:")
    run = agent.run_sync("Pay", user="ann", run_id="run/1")
    return run, run.pending[0]


@contextmanager
def receiving(tls=None):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            server.awake.wait()
            server.bodies.append(body)
            self.send_response(server.status)
            self.end_headers()
            self.wfile.write(b"ok")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.status, server.awake = [], 200, threading.Event()
        server.address = f"127.0.0.1:{server.server_port}"
        server.url = f"json://{server.address}/{SECRET}"
        server.awake.set()
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.awake.set()
        server.shutdown()


@pytest.fixture
def hook():
    with receiving() as server:
        yield server


def strings(value):
    if isinstance(value, dict | list):
        values = value.values() if isinstance(value, dict) else value
        return "\n".join(map(strings, values))
    return (
        re.sub(r"\\(\W)", r"\1", value) if isinstance(value, str) else ""
    )  # As Markdown shows it.


def test_a_webhook_gets_the_summary_and_a_link_that_signs_nobody_in(hook):
    console = "https://me:pw@ops.example.com/agents/?token=abc"
    Notifier(hook.url, console=console)(*waiting("Pay $9,000.50 at 10:30?"))
    [body] = hook.bodies
    assert body["title"] == "ask_person asks for a person"
    assert body["message"].splitlines() == [
        "Pay $9,000.50 at 10:30?",
        "Run run/1 of desk for ann is waiting.",
        "https://ops.example.com/agents/runs/run%2F1",
    ]


def test_an_email_reaches_only_its_recipient_and_holds_only_our_link():
    class Mailbox(list):
        async def handle_DATA(self, server, session, envelope):
            self.append(envelope)
            return "250 OK"

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    smtp = Controller(mailbox := Mailbox(), hostname="127.0.0.1", port=port, ready_timeout=60)
    smtp.start()
    try:
        url = f"mailto://127.0.0.1:{port}?from=desk@example.com&to=bob@example.com"
        Notifier(url, console="http://localhost:8421")(*waiting(HOSTILE))
    finally:
        smtp.stop()
    [envelope] = mailbox
    message = email.message_from_bytes(envelope.content, policy=email.policy.default)
    assert (envelope.rcpt_tos, message["Bcc"]) == (["bob@example.com"], None)
    text = "".join(part.get_content() for part in message.walk() if not part.is_multipart())
    assert "http://localhost:8421/runs/run%2F1" in text
    assert "(at)everyone" in text and not LIVE.search(text)


@pytest.mark.parametrize("options", ["", "?format=markdown"])
@pytest.mark.parametrize("service", ["webhook", "slack", "discord"])
def test_a_models_text_mentions_nobody_and_links_nowhere(hook, monkeypatch, service, options):
    urls = {
        "webhook": hook.url,
        "slack": "slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ",
        "discord": f"discord://{'1' * 18}/{'t' * 64}",
    }
    for name, address in (("slack", "webhook_url"), ("discord", "notify_url")):
        plugin = type(Apprise.instantiate(urls[name]))
        monkeypatch.setattr(plugin, address, f"http://{hook.address}")
    Notifier(urls[service] + options)(*waiting(HOSTILE))
    sent = strings(hook.bodies)
    assert "everyone" in sent and not LIVE.search(sent)


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_a_models_text_mentions_nobody_in_teams(tmp_path):
    pem = tmp_path / "self-signed.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    subprocess.run([*command.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    with receiving(tls) as teams:
        url = f"workflows://{teams.address}/flow/{SECRET}?verify=no"
        Notifier(url, console="https://ops.example.com")(*waiting(HOSTILE))
    sent, link, _ = strings(teams.bodies).partition("](https://ops.example.com/runs/run%2F1)")
    assert link and "Boss" in sent and not LIVE.search(sent)
    assert "mention" not in strings(teams.bodies).splitlines()


def test_a_failed_channel_raises_leaks_nothing_and_is_the_only_one_retried(hook, caplog):
    caplog.set_level(1)
    item = waiting()
    with receiving() as broken:
        broken.status = 500
        notifier = Notifier(hook.url, broken.url)
        for _ in range(2):
            with pytest.raises(SureloopError, match=r"channel 2 \(JSON\) failed") as caught:
                notifier(*item)
        broken.status = 200
        notifier(*item)
    assert (len(hook.bodies), len(broken.bodies)) == (1, 3)
    with pytest.raises(SureloopError, match="channel 1"):
        Notifier(broken.url)(*item)  # Now the connection is refused.
    shown = f"{caught.value!r} {notifier!r} {caplog.text}"
    assert SECRET not in shown and broken.address not in shown

    logging.getLogger("urllib3.connectionpool").debug("the application's own request")
    assert "own request" in caplog.text


def test_a_channel_that_hangs_times_out(hook):
    hook.awake.clear()
    with pytest.raises(SureloopError, match="timed out"):
        Notifier(hook.url, timeout=0.2)(*waiting())


@pytest.mark.parametrize(
    ("urls", "options", "message"),
    [
        ([], {}, "at least one URL"),
        ([f"nowhere://{SECRET}"], {}, "URL 1 is not"),
        (["json://localhost", f"slack://{SECRET}"], {}, "URL 2 is not"),
        ([["json://localhost"]], {}, "URL 1 is not"),
        (["json://localhost"], {"console": "ops.example.com"}, "console's address"),
        (["json://localhost"], {"console": 8421}, "console's address"),
        (["json://localhost"], {"timeout": "5"}, "number of seconds"),
    ],
)
def test_bad_arguments_are_refused_without_quoting_a_url(caplog, urls, options, message):
    caplog.set_level(1)
    with pytest.raises(UsageError, match=message) as caught:
        Notifier(*urls, **options)
    assert SECRET not in f"{caught.value} {caplog.text}"
