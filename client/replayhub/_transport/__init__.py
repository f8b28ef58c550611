"""How requests reach one server. `requests`, `retry` and `revisions` do no I/O."""
