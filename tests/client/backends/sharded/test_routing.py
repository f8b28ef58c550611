import pytest

from replayhub import InvalidRequestError
from replayhub._backends.sharded.published import PUBLISHED_ROUTES
from replayhub._backends.sharded.routing import ROUTES
from replayhub.protocol import commands, messages


def test_each_commands_routing_is_implemented_and_each_implementation_is_used():
    wanted = {"buffers": set(), "published": set()}
    for command in commands.COMMANDS.values():
        wanted[command.collection].add(command.routing)
    assert wanted == {"buffers": set(ROUTES), "published": set(PUBLISHED_ROUTES)}
    assert {*ROUTES, *PUBLISHED_ROUTES} == set(commands.Routing)


def test_a_command_for_one_shard_is_refused_for_the_whole_buffer(make):
    with pytest.raises(InvalidRequestError, match="'fill' is a call to one shard"):
        make()._backend.call(commands.FILL, messages.Request())
