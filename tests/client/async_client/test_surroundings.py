"""The client in other loops, threads and processes, and on other kinds of connection."""

import asyncio
import gc
import pickle
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import trustme
import uvloop

import replayhub
from awaiting import eventually
from harness import numbered
from programs import source_environment


def run_program(source, url, *arguments):
    """With warnings as errors, it must print none."""
    start = "import asyncio, os, pickle, sys, replayhub\n"
    command = [sys.executable, "-X", "dev", "-W", "error", "-c", start + textwrap.dedent(source)]
    env = source_environment(REPLAYHUB_URL=url)
    done = subprocess.run([*command, *arguments], env=env, capture_output=True, text=True)
    # Whether asyncio reports a step as slow depends on the machine.
    printed = [line for line in done.stderr.splitlines() if not line.startswith("Executing <")]
    assert (done.returncode, printed) == (0, [])
    return done.stdout


def test_objects_go_from_loop_to_loop_and_serve_several_at_once(aclient, amake, background):
    queue = asyncio.run(amake("queue", capacity=1000))
    writer, batches = queue.writer(), queue.batches(100)

    async def use(start):
        await asyncio.gather(*(queue.add({"x": x}) for x in range(start, start + 100)))

    async def use_shared(start):
        await asyncio.gather(*(writer.add({"x": x}) for x in range(start, start + 200)))
        await writer.flush()
        return await asyncio.gather(anext(batches), anext(batches))

    for running in [background(asyncio.run, use(0)), background(uvloop.run, use(100))]:
        running.result()
    drawn = [*asyncio.run(use_shared(200)), *uvloop.run(use_shared(400))]
    drawn.append(asyncio.run(queue.sample(200)))
    asyncio.run(aclient.close())
    assert sorted(replayhub.concat(drawn)["x"]) == [*range(600)]


def test_a_loop_that_cannot_watch_sockets_is_named(make, aclient):
    class Proactor(asyncio.SelectorEventLoop):
        def add_reader(self, *arguments):
            raise NotImplementedError

    with asyncio.Runner(loop_factory=Proactor) as runner:
        with pytest.raises(replayhub.InvalidRequestError, match="cannot run in a Proactor"):
            runner.run(aclient.buffer("never"))
        runner.run(aclient.close())


async def test_tls_and_a_host_name(start_server, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "tls.pem"
    )
    url = f"https://localhost:{start_server('--tls-cert', pem, '--tls-key', pem).port}"
    with pytest.raises(replayhub.AuthError, match="is not trusted"):
        await replayhub.AsyncClient(url).buffers()
    data = np.random.default_rng(0).integers(256, size=(2, 4 << 20), dtype=np.uint8)
    async with replayhub.AsyncClient(url, verify=tmp_path / "ca.pem") as client:
        queue = await client.create_buffer("b", kind="queue", capacity=2)
        drawing = asyncio.create_task(queue.sample(2))
        await queue.add({"x": data[0]})
        async with queue.writer() as writer:
            await writer.add({"x": data[1]})
        assert np.array_equal((await drawing)["x"], data)
        assert await queue.size() == 0


async def test_no_call_blocks_the_loop_while_the_server_is_stopped(server):
    async with replayhub.AsyncClient(server.url, timeout=20) as client:
        buffer = await client.create_buffer("b", capacity=4)
        await buffer.add(item := {"x": np.zeros(8 << 20, np.uint8)})
        # These have to ask for the buffer's options first.
        fresh = pickle.loads(pickle.dumps(buffer))
        dropped = buffer.batches(1, prefetch=0)
        await dropped.update_priorities(await buffer.ids(), [2.0])
        server.process.send_signal(signal.SIGSTOP)
        writer = fresh.writer()
        calls = asyncio.gather(
            *(buffer.add(item), fresh.sample(1), writer.add(item), anext(fresh.batches(1))),
            *(anext(fresh.epoch(1)), client.buffers()),
        )
        del dropped
        gc.collect()
        # A call that blocked would keep this from running, and would fail in the end.
        await asyncio.sleep(0.1)
        assert not calls.done()
        server.process.send_signal(signal.SIGCONT)
        await calls
        await writer.close()

        async def is_updated():
            return 2 in (await buffer.get(await buffer.ids())).priorities

        await eventually(is_updated)
        assert await buffer.size() == 3


async def test_a_silent_server_is_given_up_after_the_timeout(shared_server, start_proxy, make):
    proxy, name = start_proxy(shared_server), make().name
    async with replayhub.AsyncClient(proxy.url, timeout=0.2) as client:
        buffer = await client.buffer(name)
        for _ in range(2):
            proxy.swallow(b"/size")
        with pytest.raises(replayhub.ServerUnavailableError, match="no reply came"):
            await buffer.size()
        assert await buffer.size() == 0


@pytest.mark.also_on_shards
def test_a_program_that_closes_nothing_loses_nothing_and_does_not_warn(client, make):
    queue, other = make("queue"), make("queue")
    queue.extend(numbered(0, 6))
    source = """
        async def main():
            global held, writer
            client = replayhub.AsyncClient()
            queue, other = await client.buffer(sys.argv[1]), await client.buffer(sys.argv[2])
            writer = other.writer(flush_interval=1000)
            await writer.add({"x": 7})
            waiting = asyncio.create_task(other.take(50))
            held = await queue.take(2)
            print(*(await queue.sample(3))["x"])

        asyncio.run(main())
    """
    assert run_program(source, client.url, queue.name, other.name) == "2 3 4\n"
    assert (len(queue), queue.sample(3, timeout=0)["x"].tolist()) == (3, [0, 1, 5])
    assert other.sample(1, timeout=0)["x"].tolist() == [7]


def test_a_pickle_loads_in_a_new_process_and_a_fork_has_its_own_connections(client, aclient, amake):
    queue = asyncio.run(amake("queue"))
    source = """
        queue = pickle.loads(bytes.fromhex(sys.argv[1]))
        asyncio.run(queue.add({"x": 0}))
        child = os.fork()
        asyncio.run(queue.add({"x": 1 if child else 2}))
        if not child:
            os._exit(0)
        os.wait()
    """
    run_program(source, client.url, pickle.dumps(queue).hex())
    assert sorted(asyncio.run(queue.sample(3))["x"]) == [0, 1, 2]
    asyncio.run(aclient.close())
    for unpicklable in (queue.writer(), queue.batches(1)):
        with pytest.raises(TypeError, match="pass its buffer"):
            pickle.dumps(unpicklable)
