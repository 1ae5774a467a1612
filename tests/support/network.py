"""Loopback HTTP servers, and a fence that keeps a test off every other address."""

import os
import socket
import ssl
import threading
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from http.client import HTTPMessage
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

LOOPBACK = "127.0.0.1"


@dataclass
class Network:
    """`names` is the only DNS there is. `attempts` lists each address that the code tried to connect to."""

    names: dict = field(default_factory=dict)
    lookups: list = field(default_factory=list)
    attempts: list = field(default_factory=list)


@pytest.fixture
def network(monkeypatch):
    """Replace name resolution, and let no connection leave the process except to 127.0.0.1."""
    fake = Network()
    real_connect = socket.socket.connect

    def getaddrinfo(host, port, *args, **kwargs):
        fake.lookups.append(host)
        addresses = [LOOPBACK] if host == LOOPBACK else fake.names.get(host)
        if not addresses:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, port)) for address in addresses]

    def connect(self, address):
        fake.attempts.append(address[0])
        assert address[0] == LOOPBACK, f"tried to connect to {address}"
        real_connect(self, address)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(socket.socket, "connect", connect)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return fake


@dataclass
class Request:
    method: str
    path: str
    headers: HTTPMessage
    body: bytes


@dataclass
class Reply:
    """A `Content-Length` header larger than the body makes a connection that drops halfway.

    `then(reader, writer)` takes the connection over after the headers, as for an upgrade or a tunnel.
    """

    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    then: object = None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        # Clients hang up on bodies that they do not want.
        with suppress(ConnectionError):
            super().handle()

    def _answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, body)
        self.server.requests.append(request)
        reply = self.server.answer(request)
        if reply is None:
            self.close_connection = True
            return
        length = str(len(reply.body))
        headers = reply.headers if reply.then else {"Content-Length": length, **reply.headers}
        self.close_connection = headers.get("Content-Length") != length
        self.send_response(reply.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)
        if reply.then:
            reply.then(self.rfile, self.wfile)

    do_GET = do_HEAD = do_POST = do_PUT = do_CONNECT = _answer

    def log_message(self, *args):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def server_bind(self):
        # The base class would look up the name of the host.
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]


@contextmanager
def http_server(answer, tls=None):
    """Serve `answer(Request) -> Reply`, or None to hang up. The server has `url`, `requests` and `answer`."""
    with _Server((LOOPBACK, 0), _Handler) as server:
        server.answer, server.requests = answer, []
        server.url = f"{'https' if tls else 'http'}://{LOOPBACK}:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def serve(network):
    """Start servers that last until the end of the test."""
    with ExitStack() as servers:
        yield lambda answer=lambda request: Reply(), **options: servers.enter_context(http_server(answer, **options))


def self_signed(folder):
    """A server's TLS context for 127.0.0.1, and the file that a client must trust."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=test")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address(LOOPBACK))]), False)
    pem = serialization.Encoding.PEM
    certificate, private = folder / "certificate.pem", folder / "key.pem"
    certificate.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    private.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, private)
    return context, certificate
