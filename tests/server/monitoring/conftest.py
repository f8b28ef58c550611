import httpx
import pytest


@pytest.fixture
def web(client):
    with httpx.Client(base_url=client.url, trust_env=False) as web:
        yield web


@pytest.fixture
def inspect(web):
    def inspect(buffer, what, status=200, **query):
        """The reply, or the message of a refusal."""
        response = web.get(f"/watch/inside/{buffer.name}/{what}", params=query)
        assert response.status_code == status, response.text
        return response.json() if status == 200 else response.json()["error"]["message"]

    return inspect
