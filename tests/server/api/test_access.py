import httpx
import pytest
import trustme

import replayhub
from replayhub import AuthError, InvalidRequestError
from replayhub_server.service.settings import parse_settings

TOKEN, READ_TOKEN = "full-s3cret", "read-s3cret"


def test_a_token_guards_every_route_and_a_read_token_only_looks(start_server, monkeypatch):
    server = start_server("--token", TOKEN, "--read-token", READ_TOKEN)
    monkeypatch.setenv("REPLAYHUB_TOKEN", TOKEN)
    owner = server.client()
    item_id = owner.create_buffer("b", capacity=5).add({"x": 1})

    with httpx.Client(base_url=server.url, trust_env=False) as web:
        assert web.get("/healthz").status_code == web.get("/docs").status_code == 200
        routes = [
            (method.upper(), path.format(name="b", channel="c"))
            for path, methods in web.get("/openapi.json").json()["paths"].items()
            for method in methods
            if path != "/healthz"
        ]

        def statuses(token):
            headers = {"authorization": f"Bearer {token}"} if token else {}
            return {r: web.request(*r, headers=headers, content="x").status_code for r in routes}

        for wrong in (None, "nope", TOKEN[:-1], TOKEN + "x"):
            assert set(statuses(wrong).values()) == {401}
        allowed = {route for route, status in statuses(READ_TOKEN).items() if status != 403}
    verbs = {path.rpartition("/")[2] for method, path in allowed if method != "GET"}
    assert " ".join(sorted(verbs)) == (
        "added-fields close-instant dropped episode-starts fetch fill get get-episodes ids "
        "members open-instant read-instant renew-instant size snapshots walk"
    )

    looker = server.client(token=READ_TOKEN).buffer("b")
    assert looker.get([item_id])["x"].tolist() == [1]
    with pytest.raises(AuthError, match="read-only"):
        looker.sample(1)
    with pytest.raises(AuthError, match="not this server's"):
        server.client(token="wrong-s3cret").buffers()
    server.stop()
    assert "s3cret" not in server.log + repr(owner)
    assert not any(b"s3cret" in f.read_bytes() for f in server.data_dir.rglob("*") if f.is_file())


def test_a_web_page_cannot_change_a_tokenless_server(shared_server, make):
    buffer = make()
    buffer.add({"x": 1})
    url, port = f"{shared_server.url}/v1/buffers/{buffer.name}/clear", shared_server.port

    def clear(**headers):
        return httpx.post(url, headers=headers, trust_env=False).status_code

    assert clear(origin="https://page.example") == clear(origin="null") == 403
    assert clear(origin=f"http://127.0.0.1:{port + 1}") == 403
    # A page whose own name has been pointed at loopback.
    assert clear(origin=f"http://page.example:{port}", host=f"page.example:{port}") == 403
    assert len(buffer) == 1
    assert clear(origin=shared_server.url) == 200


def test_tls_needs_a_trusted_certificate(start_server, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    server = start_server("--tls-cert", tmp_path / "cert.pem", "--tls-key", tmp_path / "key.pem")
    assert server.url.startswith("https://")
    with pytest.raises(AuthError, match="is not trusted"):
        server.client().buffers()
    buffer = server.client(verify=tmp_path / "ca.pem").create_buffer("b", capacity=5)
    with buffer.writer() as writer:
        writer.add({"x": list(range(50_000))})
    with buffer.batches(3) as batches:
        assert next(batches)["x"].sum() == 3 * sum(range(50_000))
    assert len(server.client(verify=False).buffers()) == 1


def test_listening_beyond_loopback_needs_a_token_or_consent():
    for host in ("0.0.0.0", "::", "", "replay.example"):
        with pytest.raises(InvalidRequestError, match="set --token, or pass --allow-no-token"):
            parse_settings({"host": host})
        assert parse_settings({"host": host, "token": "t"}).host == host
        assert parse_settings({"host": host, "allow_no_token": True}).host == host
    assert parse_settings({"host": "::1"}).token is None


def test_a_malformed_token_is_refused_without_being_shown():
    for use in (lambda t: replayhub.Client(token=t), lambda t: parse_settings({"token": t})):
        with pytest.raises(InvalidRequestError, match="without spaces") as refusal:
            use("s3cret\r\nx: y")
        assert "s3cret" not in str(refusal.value)
