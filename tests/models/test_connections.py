"""Pools, cancellation, proxies and private certificate authorities, all on loopback."""

import asyncio
import base64
import resource
import ssl
import subprocess
import sys

import pytest

from models import wire
from models.wire import QUESTION, RawServer, until
from teamtape.models import OpenAIChat
from teamtape.schema.errors import ConfigurationError
from teamtape.testing import ModelServer

LOGIN = "bob:proxy-password"


async def test_models_share_a_connection_but_no_cookies(raw, api, ask):
    peers = set()

    async def handle(request):
        peers.add(request.transport.get_extra_info("peername"))
        response = await wire.says("ok")(request)
        response.set_cookie("user", "first")
        return response

    raw.handler = handle
    for id in ("a", "b"):
        await ask(api(id, base_url=raw.url.replace("127.0.0.1", "localhost")))
    assert (len(peers), dict(raw.requests[1].cookies)) == (1, {})
    await api.close_connections()
    await ask(api("c", base_url=raw.url))
    assert len(peers) == 2


async def test_more_than_a_thousand_requests_can_be_open():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    everyone = asyncio.Barrier(1050)

    async def script(request):
        await everyone.wait()
        return "ok"

    with ModelServer(script) as server:
        model = OpenAIChat("m", base_url=server.url).resolved()
        await asyncio.gather(*[model.respond(QUESTION) for _ in range(everyone.parties)])
    assert server.peak_requests == everyone.parties


async def test_cancelling_closes_the_request(api, ask):
    async def never(request):
        await asyncio.Event().wait()

    with ModelServer(never) as server:
        attempt = asyncio.create_task(ask(api("m", base_url=server.url)))
        await until(lambda: server.open_requests == 1)
        attempt.cancel()
        await until(lambda: server.open_requests == 0)
    assert attempt.cancelled()


def test_loops_that_end_leave_no_open_connection():
    program = """
import asyncio, gc, sys
from teamtape.models import OpenAIChat
from teamtape.schema.chat import Message, ModelRequest
model = OpenAIChat("m", base_url=sys.argv[1])
for _ in range(2):
    asyncio.run(model.respond(ModelRequest(messages=(Message.of("user", "Hi"),))))
gc.collect()
"""
    with ModelServer() as server:
        command = [sys.executable, "-W", "always::ResourceWarning", "-c", program, server.url]
        done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stderr, len(server.requests)) == ("", 2)


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """A private authority, ca.pem, and the server's certificate that it signed."""
    folder = tmp_path_factory.mktemp("certificates")
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    for arguments in (
        "-subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
        "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key"
        " -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1,DNS:model.localhost",
    ):
        subprocess.run(f"{new} {arguments}".split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
async def secure(certificates):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificates / "server.pem", certificates / "server.key")
    server = RawServer()
    await server.start(ssl_context=context)
    server.url = server.url.replace("http:", "https:")
    yield server
    await server.stop()


class Proxy:
    """Demands a login, and passes every connection on to one port of 127.0.0.1."""

    def __init__(self, target_port):
        self.target_port, self.heads = target_port, []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *exception):
        self._server.close()
        await OpenAIChat.close_connections()

    async def _serve(self, reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        self.heads.append(head.decode())
        if base64.b64encode(LOGIN.encode()) not in head:
            writer.write(b"HTTP/1.1 407 Login\r\nContent-Length: 0\r\n\r\n")
            writer.close()
            return
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.target_port)
        if head.startswith(b"CONNECT"):
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            far_writer.write(head)
        await asyncio.gather(_pipe(reader, far_writer), _pipe(far_reader, writer), return_exceptions=True)


async def _pipe(reader, writer):
    try:
        while data := await reader.read(65536):
            writer.write(data)
    finally:
        writer.close()


async def test_a_private_authority_is_trusted_only_when_named(secure, certificates, api, ask, tmp_path):
    error = await ask.error(api("m", base_url=secure.url))
    assert (error.fault, "ca_bundle" in str(error), secure.requests) == ("fatal", True, [])
    drivers_file = tmp_path / "ca.pem"
    drivers_file.write_text("# Autorité\n" + (certificates / "ca.pem").read_text())
    model = api("m", base_url=secure.url, ca_bundle=str(drivers_file)).resolved()
    drivers_file.unlink()
    assert (await ask(model)).message.content == "ok"


@pytest.mark.parametrize(("content", "words"), [(None, "No such file"), ("junk", "no PEM"), ("", "no PEM")])
def test_a_bad_ca_bundle_is_named(tmp_path, content, words):
    if content is not None:
        (tmp_path / "ca.pem").write_text(content)
    with pytest.raises(ConfigurationError, match=words):
        OpenAIChat("m", api_key="k", ca_bundle=tmp_path / "ca.pem").resolved()


async def test_https_to_a_plain_server_is_explained(raw, ask):
    error = await ask.error(OpenAIChat("m", base_url=raw.url.replace("http:", "https:")))
    assert (error.fault, "http://" in str(error)) == ("fatal", True)


async def test_plain_http_goes_through_a_proxy(raw, api, ask):
    async with Proxy(raw.port) as proxy:
        reply = await ask(api("m", base_url=raw.url, proxy=f"http://{LOGIN}@{proxy.address}"))
    assert reply.message.content == "ok"
    assert proxy.heads[0].startswith(f"POST {raw.url}/")


async def test_the_environments_proxy_tunnels_tls(secure, certificates, api, ask, monkeypatch):
    async with Proxy(secure.port) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"{LOGIN}@{proxy.address}")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificates / "ca.pem"))
        reply = await ask(api("m", base_url=f"https://model.localhost:{secure.port}/v1", api_key="sk-private"))
    assert reply.message.content == "ok"
    assert proxy.heads[0].startswith("CONNECT model.localhost")
    assert "sk-private" not in proxy.heads[0]
    assert "proxy-authorization" not in secure.requests[0].headers


@pytest.mark.parametrize("scheme", ["http:", "https:"])
async def test_a_refused_proxy_login_is_fatal_and_not_shown(raw, ask, scheme):
    async with Proxy(raw.port) as proxy:
        url = raw.url.replace("http:", scheme)
        error = await ask.error(OpenAIChat("m", base_url=url, proxy=f"http://bob:wrong-one@{proxy.address}"))
    assert (error.fault, "proxy" in str(error), "wrong-one" in str(error)) == ("fatal", True, False)
