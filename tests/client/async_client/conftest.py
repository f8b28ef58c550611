import asyncio
import inspect
import itertools

import pytest

import replayhub

_numbers = itertools.count()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run a test that is a coroutine in a loop of its own, and close its client there."""
    if not inspect.iscoroutinefunction(test := pyfuncitem.obj):
        return None
    given, failures = pyfuncitem.funcargs, []

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda _, what: failures.append(what))
        try:
            await test(**{name: given[name] for name in inspect.signature(test).parameters})
        finally:
            if "aclient" in given:
                await given["aclient"].close()

    asyncio.run(main())
    assert not failures
    return True


@pytest.fixture
def aclient(client):
    return replayhub.AsyncClient(client.url, timeout=20)


@pytest.fixture
def amake(aclient):
    """Create a buffer under a fresh name."""

    def amake(kind="uniform", capacity=100, **options):
        return aclient.create_buffer(f"a{next(_numbers)}", kind=kind, capacity=capacity, **options)

    return amake
