"""The names of DreamerV3's files, each of which is a chunk of one environment's stream of steps."""

import re

# The time, the chunk's id, that of the chunk after it, and how many of its rows are used.
_CHUNK = re.compile(r"[0-9]{8}T[0-9]{6}F[0-9]+-(\w+)-(\w+)-([0-9]{1,9})")


def used_rows(stem: str) -> int | None:
    return int(match[3]) if (match := _CHUNK.fullmatch(stem)) else None


def chains(stems: list[str]) -> dict[str, list[str]]:
    """The files that follow on from each other, by the first. Other files each stand alone."""
    matches = [match for stem in stems if (match := _CHUNK.fullmatch(stem))]
    if len(matches) < len(stems):
        return {stem: [stem] for stem in stems}
    # A chunk is saved again as it grows, and once it has a successor.
    ids = {match[1] for match in matches}
    fullest = {m[1]: m for m in sorted(matches, key=lambda m: (int(m[3]), m[2] in ids))}
    later, found = {match[2] for match in fullest.values()}, {}
    for head in sorted(fullest.values(), key=lambda match: (match[1] in later, match[0])):
        chain, key = [], head[1]
        while match := fullest.pop(key, None):
            chain.append(match[0])
            key = match[2]
        if chain:
            found[chain[0]] = chain
    return found
