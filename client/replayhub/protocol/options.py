"""The names that a buffer's options take. The server has an implementation for each."""

from typing import Literal

Kind = Literal["uniform", "fifo", "random_replace", "prioritized", "queue"]
SamplerName = Literal[
    "uniform", "prioritized", "oldest", "newest", "highest_priority", "least_sampled"
]
EvictionName = Literal["oldest", "random", "lowest_priority", "reservoir", "block"]
Durability = Literal["snapshot", "journal", "none"]
Storage = Literal["memory", "disk"]
JournalSync = Literal["second", "always"]
