"""The compose files and the Dockerfile, as far as they can be checked without a Docker engine."""

import json
import os
import re
import shlex
import subprocess
import sysconfig
from urllib.parse import urlsplit

import pytest
import trustme
import typer.main

import replayhub
from programs import ROOT, environment, require, run, serving
from replayhub_server.cli.main import app
from replayhub_server.service.settings import parse_settings


def compose(*flags, **variables):
    """The services, as Compose resolves them for a user with these variables and no .env file."""
    command = [require("docker-compose"), "--env-file", os.devnull, *flags, "config"]
    output = run(*command, "--format", "json", cwd=ROOT, env=environment(**variables))
    return json.loads(output)["services"]


def instructions(kind, stage):
    """The arguments of the instructions of one kind in a stage and in those that it starts from."""
    stages = {}
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        word, _, rest = line.partition(" ")
        if word == "FROM":
            parent, _, name = rest.split()
            found = stages[name] = list(stages.get(parent, []))
        elif word == kind:
            found.append(rest)
    return stages[stage]


def container_variables(service):
    lines = instructions("ENV", service["build"]["target"])
    image = dict(pair.split("=", 1) for line in lines for pair in shlex.split(line))
    return image | service["environment"]


@pytest.fixture
def settings_of(monkeypatch):
    """What the command makes of a service's flags and variables, without listening anywhere."""

    def parse(service):
        program, verb, *flags = service["command"]
        assert program == "replayhub"
        command = typer.main.get_command(app).commands[verb]
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", container_variables(service))
            return parse_settings(command.make_context(verb, flags).params)

    return parse


def on_this_host(service, folder):
    """The container's variables, with its address, port and folders moved to ones that are ours."""
    return environment() | {
        **container_variables(service),
        "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
        "REPLAYHUB_HOST": "127.0.0.1",
        "REPLAYHUB_PORT": "0",
        "REPLAYHUB_DATA_DIR": str(folder / "data"),
        # The image comes with its kernels compiled, and so does this checkout by now.
        "NUMBA_CACHE_DIR": "",
    }


def health(env, url):
    (check,) = instructions("HEALTHCHECK", "server")
    command = json.loads(check.partition(" CMD ")[2])
    env = env | {"REPLAYHUB_PORT": str(urlsplit(url).port)}
    return subprocess.run(command, cwd=ROOT, env=env).returncode


@pytest.mark.parametrize("variables", [{}, {"REPLAYHUB_PUBLISH": "", "REPLAYHUB_TOKEN": ""}])
def test_plain_up_is_open_to_containers_and_the_hosts_loopback(variables, settings_of):
    services = compose(**variables)
    assert list(services) == ["server"]
    settings = settings_of(services["server"])
    assert (settings.host, settings.token) == ("0.0.0.0", None)
    (port,) = services["server"]["ports"]
    assert (port["host_ip"], port["published"]) == ("127.0.0.1", "8000")
    assert port["target"] == settings.port


@pytest.mark.parametrize("variables", [{}, {"REPLAYHUB_TOKEN": ""}])
def test_publishing_needs_a_token(variables, settings_of):
    server = compose(REPLAYHUB_PUBLISH="0.0.0.0", **variables)["server"]
    with pytest.raises(replayhub.InvalidRequestError, match="without a token"):
        settings_of(server)


def test_the_image_alone_needs_a_token(settings_of):
    command = json.loads(instructions("CMD", "server")[-1])
    with pytest.raises(replayhub.InvalidRequestError, match="without a token"):
        settings_of({"build": {"target": "server"}, "command": command, "environment": {}})


def test_variables_reach_the_server(settings_of):
    server = compose(
        REPLAYHUB_PUBLISH="0.0.0.0",
        REPLAYHUB_PORT="9000",
        REPLAYHUB_TOKEN="secret",
        REPLAYHUB_READ_TOKEN="look",
        REPLAYHUB_MAX_MEMORY="1GiB",
    )["server"]
    settings = settings_of(server)
    assert settings.token.get_secret_value() == "secret"
    assert settings.read_token.get_secret_value() == "look"
    assert settings.max_memory == 2**30
    (port,) = server["ports"]
    assert (port["host_ip"], port["published"], port["target"]) == (
        "0.0.0.0",
        "9000",
        settings.port,
    )


def test_the_server_is_not_root_and_owns_its_volume_and_cache(settings_of):
    server = compose()["server"]
    (volume,) = server["volumes"]
    assert (volume["type"], volume["source"]) == ("volume", "data")
    assert volume["target"] == str(settings_of(server).data_dir)
    setup = instructions("RUN", "server")[0]
    uid, name = re.search(r"useradd --uid ([1-9]\d*) .*?(\w+) +&&", setup).groups()
    assert instructions("USER", "server") == [f"{uid}:{uid}"]
    owned = setup.partition(f"install -d -o {name} -g {name} ")[2].split()
    assert owned == [volume["target"], container_variables(server)["NUMBA_CACHE_DIR"]]


def test_the_demo_finds_the_server(settings_of):
    services = compose("--profile", "demo", REPLAYHUB_TOKEN="secret")
    url = f"http://server:{settings_of(services['server']).port}"
    for role in ("actor", "learner"):
        service = services[role]
        assert service["command"] == ["python", "examples/apex_dqn.py", "--role", role]
        assert service["environment"] == {"REPLAYHUB_URL": url, "REPLAYHUB_TOKEN": "secret"}
        assert service["depends_on"]["server"]["condition"] == "service_healthy"
        assert service["build"]["target"] == "demo"
    assert services["actor"]["deploy"]["replicas"] == 2


def shards(**variables):
    return compose("--file", "docker-compose.shards.yml", **variables)


def test_each_shard_is_the_server_with_its_own_volume_and_its_documented_url(settings_of):
    server, urls = compose(REPLAYHUB_MAX_MEMORY="2GiB")["server"], []
    for name, shard in shards().items():
        assert shard | {"ports": server["ports"], "volumes": server["volumes"]} == server
        settings, (port,), (volume,) = settings_of(shard), shard["ports"], shard["volumes"]
        assert (volume["source"], volume["target"]) == (name, str(settings.data_dir))
        assert port["target"] == settings.port
        urls.append(f"http://{port['host_ip']}:{port['published']}")
    assert len(set(urls)) == 3
    assert f"REPLAYHUB_URL={','.join(urls)}\n" in (ROOT / "docs" / "docker.md").read_text()


def test_publishing_shards_needs_a_token(settings_of):
    for shard in shards(REPLAYHUB_PUBLISH="0.0.0.0").values():
        with pytest.raises(replayhub.InvalidRequestError, match="without a token"):
            settings_of(shard)
    for shard in shards(REPLAYHUB_PUBLISH="0.0.0.0", REPLAYHUB_TOKEN="secret").values():
        assert settings_of(shard).token.get_secret_value() == "secret"
        assert shard["ports"][0]["host_ip"] == "0.0.0.0"


def test_what_is_copied_is_in_the_build_context():
    admitted = re.findall(r"(?m)^!(.+)", (ROOT / ".dockerignore").read_text())
    copied = {
        source
        for stage in ("build-server", "build-demo", "server", "demo")
        for line in instructions("COPY", stage)
        if not line.startswith("--from")
        for source in line.split()[:-1]
    }
    assert copied == set(admitted)
    assert all((ROOT / source).exists() for source in copied)


def test_the_service_starts_is_healthy_and_keeps_its_buffers(tmp_path):
    server = compose()["server"]
    env = on_this_host(server, tmp_path)
    with serving(*server["command"], cwd=tmp_path, env=env) as url:
        assert health(env, url) == 0
        with replayhub.Client(url) as client:
            buffer = client.create_buffer("kept", kind="prioritized", capacity=10)
            with buffer.writer() as writer:
                writer.add({"reward": 1.0})
    assert health(env, url) == 1

    # Again on the same volume, now with a token and TLS, which the health check must survive.
    server = compose(REPLAYHUB_TOKEN="secret")["server"]
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    env = on_this_host(server, tmp_path) | {"REPLAYHUB_TLS_CERT": str(tmp_path / "server.pem")}
    with serving(*server["command"], cwd=tmp_path, env=env) as url:
        assert health(env, url) == 0
        with replayhub.Client(url, token="secret", verify=tmp_path / "ca.pem") as client:
            assert len(client.buffer("kept")) == 1
        with (
            replayhub.Client(url, token="wrong", verify=tmp_path / "ca.pem") as client,
            pytest.raises(replayhub.AuthError),
        ):
            client.buffers()
