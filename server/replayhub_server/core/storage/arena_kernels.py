"""The arena's loops over the blobs of a change. Arrays by number have an unused entry 0."""

from ..kernels import Ints, Mask, kernel
from .pool import POOL, Bytes, Int32s, PoolArrays, put_chain, release_chain

# A blob fills large blocks, which cost few links, and ends in small ones, which waste little.
LARGE, SMALL = 256, 32
# By handle: the count of references, the size, the base, the heads of the two chains and the second
# half of the hash. Then the handles that are free.
Entries = tuple[Ints, Int32s, Int32s, Int32s, Ints, Int32s]
_ENTRIES = "Tuple((i8[::1], i4[::1], i4[::1], i4[:, ::1], i8[::1], i4[::1]))"


@kernel("i8(i8)", inner=True)
def _small_blocks(size: int) -> int:
    return (size % LARGE + SMALL - 1) // SMALL


@kernel("UniTuple(i8, 3)(i8[::1], i8[::1], i8[::1], i4[::1], i8[::1], i8[::1], b1[::1])")
def count_uses(
    sizes: Ints,
    in_memory: Ints,
    bases: Ints,
    referred: Int32s,
    found: Ints,
    uses: Ints,
    fresh: Mask,
) -> tuple[int, int, int]:
    """Fills `uses` and `fresh`. Returns the handles, large blocks and small ones that they take."""
    for number in referred:
        uses[number] += 1
    for i in range(len(sizes)):
        # A frame that is here already stays in the form that it has, and needs no other base.
        if uses[i + 1] and not found[i + 1]:
            uses[bases[i]] += 1
    count = large = small = 0
    for i in range(len(sizes)):
        if not uses[i + 1]:
            found[i + 1] = 0
        fresh[i] = uses[i + 1] > 0 and found[i + 1] == 0 and sizes[i] > 0
        if fresh[i]:
            count += 1
            large += in_memory[i] // LARGE
            small += _small_blocks(in_memory[i])
    return count, large, small


@kernel("void(i8[::1], i8[::1], i8[::1], i8)", inner=True)
def _refer(counts: Ints, handles: Ints, uses: Ints, sign: int) -> None:
    for number in range(len(handles)):
        if handles[number]:
            counts[handles[number]] += sign * uses[number]


@kernel("void(i8[::1], i4[::1], i4[::1], i8[::1], i8)", inner=True)
def _let_go(counts: Ints, bases: Int32s, released: Int32s, freed: Ints, sign: int) -> None:
    for handle in released:
        counts[handle] -= sign * (handle > 0)
    for handle in freed:
        counts[bases[handle]] -= sign * (bases[handle] > 0)


@kernel(f"UniTuple(i8, 3)({_ENTRIES}, i4[::1], i8[::1], i8[::1], i8[::1])")
def find_freed(
    entries: Entries, released: Int32s, found: Ints, uses: Ints, freed: Ints
) -> tuple[int, int, int]:
    """Like `count_uses`, for the blobs that lose their last reference. It fills `freed` with them.

    It counts as the change would, and then takes that back.
    """
    counts, sizes, bases = entries[0], entries[1], entries[2]
    _refer(counts, found, uses, 1)
    count = large = small = 0
    for handle in released:
        while handle:
            counts[handle] -= 1
            if counts[handle]:
                break
            freed[count] = handle
            count += 1
            large += sizes[handle] // LARGE
            small += _small_blocks(sizes[handle])
            handle = bases[handle]
    _let_go(counts, bases, released, freed[:count], -1)
    _refer(counts, found, uses, -1)
    return count, large, small


@kernel(f"UniTuple(i8, 2)({_ENTRIES}, {POOL}, {POOL}, i8, i4[::1], i8[::1])")
def free(
    entries: Entries,
    large: PoolArrays,
    small: PoolArrays,
    spares: int,
    released: Int32s,
    freed: Ints,
) -> tuple[int, int]:
    """Returns the bytes of the freed blobs, and of those among them that have no hash."""
    counts, sizes, bases, heads, checks, spare = entries
    _let_go(counts, bases, released, freed, 1)
    stored = variable = 0
    # Backwards, so that handles and blocks are taken again in the order that they had.
    for i in range(len(freed)):
        spare[spares + i] = handle = freed[len(freed) - 1 - i]
        size = sizes[handle]
        release_chain(large, heads[handle, 0], size - size % LARGE)
        release_chain(small, heads[handle, 1], size % LARGE)
        stored += size
        variable += size * (checks[handle] == 0)
    return stored, variable


@kernel(
    f"UniTuple(i8, 2)({_ENTRIES}, {POOL}, {POOL}, i8, i8, "
    "i8[:, ::1], i8[::1], Array(u1, 1, 'C', readonly=True), i8[::1], b1[::1], i8[::1], i8[::1])"
)
def put(
    entries: Entries,
    large: PoolArrays,
    small: PoolArrays,
    spares: int,
    high_water: int,
    new_hashes: Ints,
    new_sizes: Ints,
    new_data: Bytes,
    new_bases: Ints,
    fresh: Mask,
    uses: Ints,
    handles: Ints,
) -> tuple[int, int]:
    """Stores the fresh blobs, whose `handles` it fills in. Returns what `free` does, for them."""
    counts, sizes, bases, heads, checks, spare = entries
    stored = variable = start = 0
    for i in range(len(new_sizes)):
        size = new_sizes[i]
        if fresh[i]:
            if spares:
                spares -= 1
                handle = spare[spares]
            else:
                handle, high_water = high_water, high_water + 1
            address, whole = new_data.ctypes.data + start, size - size % LARGE
            heads[handle, 0] = put_chain(large, address, whole)
            heads[handle, 1] = put_chain(small, address + whole, size - whole)
            handles[i + 1], sizes[handle], checks[handle] = handle, size, new_hashes[i, 1]
            stored += size
            variable += size * (checks[handle] == 0)
        start += size
    for i in range(len(new_sizes)):
        if fresh[i]:
            bases[handles[i + 1]] = handles[new_bases[i]]
    _refer(counts, handles, uses, 1)
    return stored, variable
