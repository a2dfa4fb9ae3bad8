"""Tokens, TLS and what is off by default."""

import datetime
import http.client
import ipaddress
import logging
import ssl
from functools import partial

import grpc
import numpy as np
import pytest
from click.testing import CliRunner
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from foxfire import FoxfireError, Status
from foxfire_client import Client
from foxfire_server.cli import main
from foxfire_server.door import listening, logs
from foxfire_server.door.access import HostNames, Policy, Right
from foxfire_server.settings import ServerSettings
from tests.serving import models
from tests.serving.wire import Code, Stub, X, arrays_of, fails, parameters, request
from tests.serving.workers.placing import client_at
from tests.support.graphs import refused
from tests.support.server import Server

NONE, INFER, LOAD = Right
POLICIES = {
    "loopback": (Policy("127.0.0.1"), LOAD, LOAD, LOAD),
    "loopback in IPv6": (Policy("::1"), LOAD, LOAD, LOAD),
    "loopback with a load token": (Policy("127.0.0.1", [], ["admin"]), INFER, INFER, LOAD),
    "any address": (Policy("0.0.0.0"), INFER, INFER, INFER),
    "any address, opted out": (Policy("0.0.0.0", open_loading=True), LOAD, LOAD, LOAD),
    "a load token": (Policy("::", [], ["admin"]), INFER, INFER, LOAD),
    "an inference token": (Policy("127.0.0.1", ["user"]), NONE, INFER, NONE),
    "both tokens": (Policy("0.0.0.0", ["user"], ["admin\n"]), NONE, INFER, LOAD),
    "opted out behind a token": (Policy("0.0.0.0", ["user"], open_loading=True), NONE, LOAD, NONE),
}


@pytest.mark.parametrize(("policy", "anonymous", "user", "admin"), POLICIES.values(), ids=POLICIES)
def test_who_has_which_right(policy, anonymous, user, admin):
    def right_of(header):
        for right in (LOAD, INFER, NONE):
            try:
                policy.require(right, header)
                return right
            except FoxfireError as error:
                assert error.status is Status.PERMISSION_DENIED

    assert (right_of("Bearer user"), right_of("bearer admin")) == (user, admin)
    for header in (None, "", "Bearer", "Bearer ", "Bearer admi", "Bearer ädmin", "Basic admin", "admin"):
        assert right_of(header) == anonymous


def test_an_empty_token_is_refused():
    with refused(Status.INVALID_PROPERTY, "not empty"):
        Policy("127.0.0.1", [" "])


@pytest.mark.parametrize("blank", ["", " \n"])
@pytest.mark.parametrize("name", ["INFER_TOKEN", "LOAD_TOKEN", "TLS_CERT", "TLS_KEY", "TLS_CLIENT_CA", "ALLOWED_HOST"])
def test_a_blank_variable_that_guards_the_server_is_refused(name, blank):
    """The second bad variable keeps a server from starting if the first is let through."""
    result = CliRunner().invoke(main, ["serve", "--json"], env={f"FOXFIRE_{name}": blank, "FOXFIRE_MAX_NODES": "x"})
    assert result.exit_code == 2 and f"FOXFIRE_{name} is empty" in result.stderr


@pytest.mark.parametrize("blank", [{"token": ""}, {"token": " "}, {"root_certificates": b""}, {"certificate": b"\n"}])
def test_the_client_takes_nothing_blank_for_nothing_given(blank):
    with refused(Status.INVALID_VALUE, "empty" if "token" in blank else "got nothing"):
        Client("127.0.0.1:0", **blank)


def test_a_page_loads_only_with_a_load_token():
    policy = Policy("127.0.0.1", [], ["admin"], open_loading=True)
    policy.require(LOAD, "Bearer admin", from_page=True)
    with refused(Status.PERMISSION_DENIED, "web page"):
        policy.require(LOAD, "Bearer guess", from_page=True)


OURS = ["localhost", "LocalHost.:8000", "127.0.0.1:8000", "127.1.2.3", "[::1]:8000", "0.0.0.0:8000", None]
FOREIGN = ["page.example", "x", "", "localhost.page.example", "127.0.0.1.page.example:80", "localhost:80@page.example"]
HOSTS = {
    "loopback": ("127.0.0.1", [], OURS, [*FOREIGN, "192.0.2.1", "[::2]"]),
    "behind a proxy": ("::1", ["Proxy.example:443", "*.corp"], [*OURS, "proxy.example:80", "a.b.corp"], FOREIGN),
    "any address": ("0.0.0.0", [], OURS + FOREIGN, []),
    "any address, with names": ("0.0.0.0", ["proxy.example"], [*OURS, "proxy.example", "192.0.2.1"], FOREIGN),
}


@pytest.mark.parametrize(("address", "allowed", "admitted", "turned_away"), HOSTS.values(), ids=HOSTS)
def test_which_hosts_are_answered(address, allowed, admitted, turned_away):
    names = HostNames(address, allowed)
    for header in admitted:
        names.require(header)
    for header in turned_away:
        with refused(Status.PERMISSION_DENIED, "--allowed-host"):
            names.require(header)


@pytest.mark.parametrize("name", ["", "https://proxy.example", "a.example,b.example"])
def test_an_allowed_host_must_be_a_name(name):
    with refused(Status.INVALID_PROPERTY, "--allowed-host takes a name"):
        HostNames("127.0.0.1", [name])


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """NAME.crt and NAME.key for three parties, each of whom signs for itself."""
    folder, now = tmp_path_factory.mktemp("keys"), datetime.datetime.now(datetime.UTC)
    for party in ("server", "client", "stranger"):
        key, day = ec.generate_private_key(ec.SECP256R1()), datetime.timedelta(1)
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, party)])
        builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
        certificate = builder.add_extension(address, False).sign(key, hashes.SHA256())
        pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
        (folder / f"{party}.crt").write_bytes(certificate.public_bytes(pem))
        (folder / f"{party}.key").write_bytes(key.private_bytes(pem, form, serialization.NoEncryption()))
    (folder / "locked.key").write_bytes(key.private_bytes(pem, form, serialization.BestAvailableEncryption(b"word")))
    return folder


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.slow)], ids="workers={}".format)
def guarded(keys, tmp_path_factory, request):
    path = models.save(models.affine(), tmp_path_factory.mktemp("guarded") / "affine.onnx")
    tls = ("--tls-cert", keys / "server.crt", "--tls-key", keys / "server.key", "--tls-client-ca", keys / "client.crt")
    tokens = {"FOXFIRE_INFER_TOKEN": "user other", "FOXFIRE_LOAD_TOKEN": "admin"}
    with Server(path, *tls, "--workers", request.param, env=tokens) as server:
        yield server


def credentials(keys, party):
    own = [(keys / f"{party}.{each}").read_bytes() for each in ("key", "crt")] if party else []
    return grpc.ssl_channel_credentials((keys / "server.crt").read_bytes(), *own)


def https(server, keys, party, method, path, token=None):
    context = ssl.create_default_context(cafile=keys / "server.crt")
    if party:
        context.load_cert_chain(keys / f"{party}.crt", keys / f"{party}.key")
    connection = http.client.HTTPSConnection(server.http, context=context)
    try:
        connection.request(method, path, headers={"Authorization": f"Bearer {token}"} if token else {})
        return connection.getresponse().status
    finally:
        connection.close()


def bearer(token):
    return [("authorization", f"Bearer {token}")]


@pytest.mark.parametrize("party", [None, "stranger"])
def test_mutual_tls_turns_strangers_away(guarded, keys, party):
    with Stub(guarded.grpc, credentials(keys, party)) as stub, fails(Code.UNAVAILABLE):
        stub.call("ServerLive")
    with pytest.raises(OSError):
        https(guarded, keys, party, "GET", "/v2/health/live")


def test_nothing_is_served_in_the_clear(guarded):
    with Stub(guarded.grpc) as stub, fails(Code.UNAVAILABLE):
        stub.call("ServerLive")
    with pytest.raises((OSError, http.client.HTTPException)):
        guarded.request("GET", "/v2/health/live")


@pytest.mark.slow
def test_tls_without_client_certificates(keys):
    with Server("--tls-cert", keys / "server.crt", "--tls-key", keys / "server.key") as server:
        assert https(server, keys, None, "GET", "/v2") == 200
        with Stub(server.grpc, credentials(keys, None)) as stub:
            assert stub.call("ServerReady").ready


def test_tokens_over_grpc(guarded, keys):
    message = request("affine", {"x": X})
    with Stub(guarded.grpc, credentials(keys, "client")) as stub:
        assert stub.call("ServerReady").ready
        with fails(Code.UNAUTHENTICATED, "no token"):
            stub.send(message)
        with fails(Code.UNAUTHENTICATED, "not known"):
            list(stub.stream(iter([message]), metadata=bearer("guess")))
        assert np.array_equal(arrays_of(stub.send(message, metadata=bearer("other")))["z"], -X)
        for method in ("RepositoryModelLoad", "RepositoryModelUnload"):
            with fails(Code.PERMISSION_DENIED, "not load"):
                stub.call(method, bearer("user"), model_name="affine")
        stub.call("RepositoryModelLoad", bearer("admin"), model_name="affine")
        upload = parameters(**{"file:1/model.onnx": b""})
        with fails(Code.PERMISSION_DENIED, "--allow-uploads"):
            stub.call("RepositoryModelLoad", bearer("admin"), model_name="new", parameters=upload)
        with fails(Code.UNIMPLEMENTED, "--allow-shared-memory"):
            stub.call("SystemSharedMemoryRegister", bearer("admin"), name="region", key="/absent")
    assert "admin" not in guarded.log()


def test_tokens_over_onnxifi(guarded, keys):
    tls = {
        "certificate": keys / "client.crt",
        "private_key": keys / "client.key",
        "root_certificates": keys / "server.crt",
    }
    model = models.affine().SerializeToString()
    # The last worker passes these calls on.
    connect = partial(client_at, guarded, -1) if guarded.worker_pids() else partial(Client, guarded.grpc)
    with connect(**tls, token="user") as client:
        assert np.array_equal(client.model("affine").run({"x": X})["z"], -X)
        with refused(Status.PERMISSION_DENIED, "not load"):
            client.init_graph(model)
    with connect(**tls, token="admin") as client:
        assert np.array_equal(client.init_graph(model).run({"x": X})["z"], -X)


@pytest.mark.parametrize(
    ("method", "path", "codes"),
    [
        ("GET", "/v2/health/ready", [200, 200, 200]),
        ("GET", "/v2/models/affine", [401, 200, 200]),
        ("GET", "/metrics", [401, 200, 200]),
        ("POST", "/v2/models/affine/infer", [401, 400, 400]),
        ("POST", "/v2/repository/models/affine/load", [401, 403, 200]),
        ("POST", "/v2/repository/models/absent/unload", [401, 403, 404]),
        ("POST", "/v2/foxfire/check", [401, 403, 400]),
    ],
)
def test_tokens_over_rest(guarded, keys, method, path, codes):
    assert [https(guarded, keys, "client", method, path, token) for token in (None, "user", "admin")] == codes


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (("server.crt", None, None), "both --tls-cert and --tls-key"),
        ((None, None, "client.crt"), "both --tls-cert and --tls-key"),
        (("server.crt", "absent.key", None), "no file"),
        (("server.crt", "client.key", None), "KEY_VALUES_MISMATCH"),
        (("stranger.crt", "locked.key", None), "passphrase"),
        (("server.crt", "server.key", "client.key"), "no PEM certificate"),
    ],
)
def test_unusable_tls_files_are_named(keys, files, cause):
    cert, key, authorities = (each and keys / each for each in files)
    with refused(Status.INVALID_PROPERTY, cause):
        listening.tls_context(ServerSettings(tls_cert=cert, tls_key=key, tls_client_ca=authorities))


def test_a_text_log_line_cannot_be_forged():
    record = logging.makeLogRecord({"msg": "loaded", "levelname": "INFO", "fields": {"model": 'a" b=c\n\x1b\u2028'}})
    assert logs.Formatter(as_json=False).format(record).endswith(r'event=loaded model="a\" b=c\n\u001b\u2028"')
