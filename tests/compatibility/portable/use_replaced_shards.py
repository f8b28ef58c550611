"""This SDK cannot follow a replacement, so it must not open the buffer with any list of urls."""

import sys

import replayhub

for urls in sys.argv[1:]:
    message = ""
    try:
        replayhub.Client(urls).buffer("b", timeout=0)
    except replayhub.InvalidRequestError as error:
        message = str(error)
    assert "has had a shard replaced" in message, message
