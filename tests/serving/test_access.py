"""Who is served. Requests go straight to the ASGI application, and no socket is opened."""

import asyncio

import pytest
from starlette.datastructures import Headers

from bitfold import models
from bitfold.serving.access import Access
from bitfold.serving.application import Api

PAGE, OTHER = "http://page.invalid:3000", "http://other.invalid"


@pytest.fixture(scope="module")
def ask(sentence_folder):
    encoder = models.load(sentence_folder)

    def ask(access, method="GET", path="/v1/models", **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        scope = {"type": "http", "method": method, "path": path, "query_string": b""}
        scope["headers"], sent = Headers({"host": "localhost"} | headers).raw, []

        async def send(message):
            sent.append(message)

        asyncio.run(Api({"tiny": encoder}, access=access).app(scope, None, send))
        return sent[0]["status"], Headers(raw=sent[0]["headers"])

    return ask


def test_an_address_beyond_loopback_needs_a_key_or_an_open_server():
    for host in ("127.0.0.1", "::1", "localhost"):
        Access().check_address(host)
    for host in ("0.0.0.0", "::", "", "0"):
        Access("key").check_address(host)
        Access(is_open=True).check_address(host)
        with pytest.raises(ValueError, match="--api-key, or pass --open"):
            Access().check_address(host)


def test_without_a_key_only_loopback_is_a_host(ask):
    for host in ("localhost:8080", "LOCALHOST", "app.localhost", "127.0.0.1:1", "[::1]:8080"):
        assert ask(Access(), host=host)[0] == 200
    for host in ("page.invalid", "localhost.page.invalid", "127.0.0.1.page.invalid:80", "a b", ""):
        assert ask(Access(), host=host)[0] == ask(Access(), path="/health", host=host)[0] == 403
        assert ask(Access(is_open=True), host=host)[0] == 200
        assert ask(Access("key"), host=host, authorization="Bearer key")[0] == 200


def test_without_a_key_only_named_origins_are_served(ask):
    for access in (Access(), Access(is_open=True), Access(origins=[PAGE])):
        assert [ask(access, origin=origin)[0] for origin in (OTHER, "null")] == [403, 403]
    assert ask(Access(origins=["*"]), origin=OTHER)[0] == 200


@pytest.mark.parametrize("key", [None, "key"])
def test_a_named_origin_passes_its_preflight_and_can_read_answers_and_errors(ask, key):
    access, allowed = Access(key, [f"{PAGE}/"]), "access-control-allow-origin"
    wanted = {
        "access_control_request_method": "POST",
        "access_control_request_headers": "authorization, x-stainless-os",
    }
    status, headers = ask(access, "OPTIONS", "/v1/embeddings", origin=PAGE, **wanted)
    assert (status, headers[allowed]) == (200, PAGE)
    assert headers["access-control-allow-headers"] == "authorization, x-stainless-os"
    assert allowed not in ask(access, "OPTIONS", "/v1/embeddings", origin=OTHER, **wanted)[1]
    for given, expected in (("Bearer key", 200), ("", 401 if key else 200)):
        status, headers = ask(access, origin=PAGE, authorization=given)
        assert (status, headers[allowed]) == (expected, PAGE)
    assert allowed not in ask(access, origin=OTHER, authorization="Bearer key")[1]
