"""One buffer over several servers. It offers what `_server` and `_remote` do for one."""
