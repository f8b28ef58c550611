import re

import httpx

from programs import ROOT

ASSETS = ROOT / "server/replayhub_server/api/dashboard/assets"
TYPES = {
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
}


def test_the_files_need_no_token_and_keep_their_types_whatever_the_system_says(start_server):
    prelude = "import mimetypes; mimetypes.add_type('text/plain', '.js')"
    server = start_server("--token", "t", prelude=prelude)
    files = [path for path in ASSETS.rglob("[!.]*") if path.is_file()]
    with httpx.Client(base_url=server.url, trust_env=False) as web:
        for path in files:
            reply = web.get(f"/assets/{path.relative_to(ASSETS).as_posix()}")
            assert reply.content == path.read_bytes()
            assert reply.headers["content-type"].partition(";")[0] == TYPES[path.suffix]
        page = web.get("/")
        icon = re.search('rel="icon" href="(.*?)"', page.text)[1]
        assert web.get(icon).status_code == web.head("/").status_code == 200
        for outside in ("missing.js", "views", "%2e%2e/index.html", "%2e%2e/__init__.py"):
            assert web.get(f"/assets/{outside}").status_code == 404

    policy = dict(
        rule.split(" ", 1) for rule in page.headers["content-security-policy"].split("; ")
    )
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert policy.pop("require-trusted-types-for") == "'script'"
    assert set(policy.values()) == {"'none'", "'self'"}


def test_a_browser_keeps_a_file_only_while_its_content_is_the_same(shared_server):
    with httpx.Client(base_url=shared_server.url, trust_env=False) as web:
        tags = {path: web.get(path).headers["etag"] for path in ("/", "/assets/main.js")}
        for path, own in tags.items():
            for tag in tags.values():
                reply = web.get(path, headers={"if-none-match": tag})
                assert reply.status_code == (304 if tag == own else 200)
                assert reply.headers["cache-control"] == "no-cache"
