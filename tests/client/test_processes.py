"""The SDK across fork, spawn, exit and Ctrl-C. Each program runs in a process of its own."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import textwrap

import psutil
import pytest

import replayhub
from harness import contents, numbered, until, waiting
from programs import source_environment

pytestmark = pytest.mark.also_on_shards


@pytest.fixture
def program(tmp_path, client):
    started = []

    def start(source, *arguments):
        script = tmp_path / "program.py"
        script.write_text("import math, os, sys, replayhub\n" + textwrap.dedent(source))
        env = source_environment(REPLAYHUB_URL=client.url, TMPDIR=str(tmp_path))
        started.append(
            subprocess.Popen(
                [sys.executable, "-u", script, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                env=env,
                start_new_session=True,
            )
        )
        return started[-1]

    yield start
    for process in started:
        with process, contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def finish(process):
    output, errors = process.communicate(timeout=60)
    assert process.returncode == 0, errors
    return output


def test_the_public_names_are_pinned():
    assert " ".join(replayhub.__all__) == (
        "AsyncBatch AsyncBatches AsyncBuffer AsyncClient AsyncWriter "
        "AuthError Batch Batches Buffer BufferInfo BufferNotFoundError Client ConflictError Drop "
        "Field Hindsight InvalidRequestError MemoryLimitError MixedBatches Mixture Published "
        "Replacement ReplayHubError SchemaError ServerUnavailableError Snapshot StorageError "
        "UpdateResult WaitTimeoutError Writer __version__ concat linear local mix"
    )


def test_importing_the_sdk_loads_nothing_heavy(program):
    heavy = {"replayhub_server", "fastapi", "numba", "torch", "pydantic", "ml_dtypes"}
    heavy |= {"asyncio", "greenlet"}
    assert finish(program(f"print(sorted({heavy} & set(sys.modules)))")) == "[]\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_write_through_the_parents_buffer_and_flush_at_exit(make, program, method):
    buffer = make(capacity=1000)
    source = """
        import multiprocessing

        def act(buffer, start):
            global writer
            writer = globals().get("writer") or buffer.writer(flush_interval=math.inf)
            for x in range(start, start + 50):
                buffer.add({"x": x})
                writer.add({"x": x + 50})

        if __name__ == "__main__":
            buffer = replayhub.Client().buffer(sys.argv[1])
            act(buffer, 0)
            context = multiprocessing.get_context(sys.argv[2])
            children = [context.Process(target=act, args=(buffer, s)) for s in (100, 200)]
            for child in children:
                child.start()
            act(buffer, 300)
            for child in children:
                child.join()
    """
    finish(program(source, buffer.name, method))
    assert sorted(contents(buffer)) == list(range(400))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_flush_at_exit_waits_for_threads_and_for_the_programs_own_handlers(
    make, program, method
):
    buffer = make()
    source = """
        import atexit, multiprocessing, threading

        def act(buffer, start):
            global writer
            threading.main_thread().join()
            writer = buffer.writer(flush_interval=math.inf)
            writer.extend({"x": range(start, start + 5)})

        def start_thread(buffer, start):
            threading.Thread(target=act, args=(buffer, start)).start()

        if __name__ == "__main__":
            buffer = replayhub.Client().buffer(sys.argv[1])
            context = multiprocessing.get_context(sys.argv[2])
            child = context.Process(target=start_thread, args=(buffer, 0))
            child.start()
            child.join()
            start_thread(buffer, 5)
            atexit.register(lambda: writer.add({"x": 10}))
    """
    finish(program(source, buffer.name, method))
    assert contents(buffer) == list(range(11))


@pytest.mark.parametrize("start", ["act()", "Process(target=act).start()"])
@pytest.mark.one_server("its capacity is below the number of shards")
def test_ctrl_c_is_not_held_up_by_an_open_writer_at_exit(make, program, start):
    queue = make("queue", 1)
    source = f"""
        from multiprocessing import get_context
        Process = get_context("fork").Process

        def act():
            writer = replayhub.Client(timeout=math.inf).buffer(sys.argv[1]).writer()
            writer.extend({{"x": range(5)}})
            writer.flush()

        {start}
    """
    process = program(source, queue.name)
    waiting(queue)
    os.killpg(process.pid, signal.SIGINT)
    assert "gave those 4 up" in process.communicate(timeout=60)[1]


def test_a_child_with_threads_of_its_own_exits_and_so_does_its_private_server(program, tmp_path):
    source = """
        import multiprocessing, threading
        from concurrent.futures import ThreadPoolExecutor

        def act():
            global writer, pool
            client = replayhub.local(data_dir=sys.argv[1])
            writer = client.create_buffer("b", capacity=5).writer(flush_interval=math.inf)
            writer.add({"x": 1})
            for thread in threading.enumerate():
                if not thread.daemon and thread is not threading.current_thread():
                    thread.join()
            pool = ThreadPoolExecutor(1)
            pool.submit(writer.add, {"x": 2})

        child = multiprocessing.get_context("fork").Process(target=act)
        child.start()
        child.join()
    """
    finish(program(source, tmp_path / "kept"))
    with replayhub.local(data_dir=tmp_path / "kept") as client:
        assert contents(client.buffer("b")) == [1, 2]


def test_an_episode_that_a_forked_child_finishes_is_not_whole(make, program):
    buffer = make()
    source = """
        with replayhub.Client().buffer(sys.argv[1]).writer() as writer:
            writer.add({"x": 0, "done": False})
            if child := os.fork():
                os.waitpid(child, 0)
            else:
                writer.extend({"x": [1, 2, 3], "done": [True, False, True]})
    """
    finish(program(source, buffer.name))
    assert (len(buffer), [episode["x"].tolist() for episode in buffer.episodes()]) == (4, [[2, 3]])


def test_a_forked_child_takes_neither_the_parents_batches_nor_its_updates(make, program):
    buffer = make("prioritized")
    buffer.extend(numbered(0, 10))
    source = """
        with replayhub.Client().buffer(sys.argv[1]).batches(1) as batches:
            batches.update_priorities(next(batches).ids, [2])
            child = os.fork()
            for _ in range(20):
                batches.update_priorities(next(batches).ids, [2])
        if child:
            sys.exit(os.waitpid(child, 0)[1])
    """
    finish(program(source, buffer.name))
    assert buffer.info().priority_updates == 41


def test_a_buffer_pickles_as_an_address_without_the_environments_token(make, monkeypatch):
    buffer = make()
    buffer.add({"x": 1})
    assert contents(pickle.loads(pickle.dumps(buffer))) == [1]
    monkeypatch.setenv("REPLAYHUB_TOKEN", "hush")
    assert b"hush" not in pickle.dumps(replayhub.Client(buffer._client.url))


def test_threads_can_share_a_buffer(make, background):
    buffer = make(capacity=1000)

    def work(start):
        return [buffer.get([buffer.add({"x": x})])["x"][0] for x in range(start, start + 50)]

    results = [background(work, start) for start in range(0, 400, 50)]
    assert [x for result in results for x in result.result()] == list(range(400))


WAITS = {
    "sample": "buffer.sample(5, timeout=math.inf)",
    "batches": "with buffer.batches(5) as batches: next(batches)",
    "extend": "buffer.extend({'x': range(4)}, timeout=math.inf)",
    "writer": "with buffer.writer(batch_size=1) as w: [w.add({'x': x}) for x in range(99)]",
    "close": "with buffer.writer() as w: w.extend({'x': range(9)})",
}


@pytest.mark.parametrize("call", WAITS)
@pytest.mark.one_server("what must fit the buffer must fit one shard")
def test_ctrl_c_ends_a_waiting_call_and_its_wait_on_the_server(make, program, call):
    buffer = make("queue", 5)
    buffer.extend(numbered(0, 3))
    source = f"""
        buffer = replayhub.Client(timeout=math.inf).buffer(sys.argv[1])
        try:
            {WAITS[call]}
        except KeyboardInterrupt:
            print("interrupted")
            sys.stdin.read()
    """
    process = program(source, buffer.name)
    waiting(buffer)
    process.send_signal(signal.SIGINT)
    assert process.stdout.readline() == "interrupted\n"
    until(lambda: not buffer.info().waiting)
    finish(process)
    assert contents(buffer)[:3] == [0, 1, 2]


def test_a_private_server_survives_an_interrupt_and_dies_with_its_parent(program, tmp_path):
    source = """
        buffer = replayhub.local().create_buffer("b", capacity=1)
        try:
            print("ready")
            sys.stdin.readline()
        except KeyboardInterrupt:
            buffer.add({"x": 1})
            print(len(buffer))
        sys.stdin.readline()
    """
    process = program(source)
    assert process.stdout.readline() == "ready\n"
    (server,) = psutil.Process(process.pid).children()
    os.killpg(process.pid, signal.SIGINT)
    assert process.stdout.readline() == "1\n"
    assert list(tmp_path.glob("replayhub-*"))
    process.kill()
    until(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)
    assert not list(tmp_path.glob("replayhub-*"))


def test_at_exit_writers_flush_before_a_private_server_saves_and_stops(program, tmp_path, caplog):
    source = """
        client = replayhub.local(data_dir=sys.argv[1])
        writer = client.create_buffer("b", capacity=5).writer(flush_interval=math.inf)
        writer.add({"x": 7})
    """
    finish(program(source, tmp_path / "kept"))
    with replayhub.local(data_dir=tmp_path / "kept", token="secret") as client:
        buffer = client.buffer("b")
        assert contents(buffer) == [7]
    assert "buffer 'b' holds 1 item and was loaded from disk, as saved 0:00:" in caplog.text
    with pytest.raises(replayhub.ServerUnavailableError, match=r"stopped by close\(\)"):
        len(buffer)


def test_closing_a_private_server_first_closes_other_clients_writers_to_it(make, tmp_path):
    elsewhere = make().writer()
    elsewhere.add({"x": 1})
    with replayhub.local(data_dir=tmp_path) as client:
        client.create_buffer("b", capacity=5)
        writer = replayhub.Client(client.url, timeout=5).buffer("b").writer(flush_interval=3600)
        writer.add({"x": 7})
    with replayhub.local(data_dir=tmp_path) as client:
        saved = client.buffer("b")
        assert saved.get(saved.ids())["x"].tolist() == [7]
    with pytest.raises(replayhub.InvalidRequestError, match="is closed"):
        writer.add({"x": 8})
    # A writer to another server stays open.
    elsewhere.add({"x": 2})


def test_a_bad_setting_of_a_private_server_is_named():
    with pytest.raises(replayhub.InvalidRequestError, match="did you mean 'max_memory'"):
        replayhub.local(max_memroy="1GB")


def test_a_client_does_no_io_until_used_and_then_names_the_server():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        client = replayhub.Client(address, timeout=0.1)
        with pytest.raises(replayhub.ServerUnavailableError, match=f"http://{address}.*refused"):
            client.buffers()


@pytest.mark.parametrize("url", ["ftp://localhost", "http://", "http://localhost:x", "a b", 8000])
def test_a_bad_url_is_refused(url):
    with pytest.raises(replayhub.InvalidRequestError, match="must look like"):
        replayhub.Client(url)
