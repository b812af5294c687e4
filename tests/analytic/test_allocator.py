import random
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lcm.analytic.allocator import MIB, BlockPool, ExpandablePool, round_up, segment_bytes


@pytest.mark.parametrize(
    ("request_bytes", "segment"),
    [(512, 2), (MIB, 2), (MIB + 512, 20), (10 * MIB - 512, 20), (10 * MIB, 10), (10 * MIB + 512, 12)],
)
def test_segment_sizes(request_bytes, segment):
    assert segment_bytes(request_bytes) == segment * MIB


def test_a_large_block_is_split_only_if_more_than_a_mebibyte_remains():
    assert BlockPool(small=False).allocate(11 * MIB)[1] == 12 * MIB
    assert BlockPool(small=False).allocate(11 * MIB - 512)[1] == 11 * MIB - 512


def test_the_best_fit_is_taken_not_the_first():
    pool = BlockPool(small=False)
    blocks = [pool.allocate(size * MIB) for size in (40, 20, 30)]
    for block in blocks:
        pool.release(*block)
    assert pool.allocate(24 * MIB)[0] == blocks[2][0]
    assert pool.reserved_bytes == 90 * MIB


def test_neighbours_merge_within_a_segment_but_not_across_segments():
    pool = BlockPool(small=False)
    blocks = [pool.allocate(5 * MIB) for _ in range(8)]
    for block in blocks[::2] + blocks[1::2]:
        pool.release(*block)
    pool.release(*pool.allocate(20 * MIB))
    assert pool.reserved_bytes == 40 * MIB
    pool.allocate(22 * MIB)
    assert pool.reserved_bytes == 62 * MIB


def test_only_segments_that_are_wholly_free_go_back_to_the_driver():
    pool = BlockPool(small=False)
    first, _, whole = (pool.allocate(size * MIB) for size in (5, 5, 30))
    pool.release(*first)
    pool.release(*whole)
    assert pool.has_room(30 * MIB)
    pool.empty_cache()
    assert pool.reserved_bytes == 20 * MIB
    assert pool.has_room(10 * MIB) and not pool.has_room(11 * MIB)


class PlainPool:
    """The same rules, by a scan over lists of [size, is free] blocks."""

    def __init__(self, small):
        self.small, self.segments = small, []

    def allocate(self, size):
        fits = [(b[0], s, i) for s, blocks in enumerate(self.segments) for i, b in enumerate(blocks) if b[1]]
        fits = [fit for fit in fits if fit[0] >= size]
        if not fits:
            self.segments.append([[segment_bytes(size), True]])
        found, segment, index = min(fits, default=(segment_bytes(size), -1, 0))
        blocks = self.segments[segment]
        split = found - size >= 512 if self.small else found - size > MIB
        blocks[index : index + 1] = [[size, False], [found - size, True]] if split else [[found, False]]
        return blocks[index]

    def release(self, block):
        block[1] = True
        for blocks in self.segments:
            for index in reversed(range(1, len(blocks))):
                if blocks[index - 1][1] and blocks[index][1]:
                    blocks[index - 1][0] += blocks.pop(index)[0]


@given(st.booleans(), st.lists(st.tuples(st.booleans(), st.integers(1, 2048)), min_size=20, max_size=80))
def test_it_agrees_with_a_plain_implementation(small, actions):
    pool, plain, live = BlockPool(small), PlainPool(small), []
    for frees, number in actions:
        if frees and live:
            block, twin = live.pop(number % len(live))
            pool.release(*block)
            plain.release(twin)
        else:
            size = round_up(number * 512 if small else MIB + number * 12_345)
            live.append((pool.allocate(size), plain.allocate(size)))
            assert live[-1][0][1] == live[-1][1][0] >= size
        spans = sorted(block for block, _ in live)
        assert all(start + size <= after for (start, size), (after, _) in pairwise(spans))
    assert pool.reserved_bytes == sum(size for blocks in plain.segments for size, _ in blocks)


def test_an_expandable_segment_grows_by_pages_and_gives_idle_ones_back():
    pool = ExpandablePool(small=False)
    first, second = pool.allocate(50 * MIB), pool.allocate(15 * MIB)
    assert (first, second, pool.reserved_bytes) == ((0, 50 * MIB), (50 * MIB, 15 * MIB), 80 * MIB)
    pool.release(*first)
    pool.empty_cache()
    assert pool.reserved_bytes == 40 * MIB  # The page from 40 to 60 MiB is partly in use.
    assert pool.growth_bytes(60 * MIB) == 60 * MIB  # Too long for the hole, it follows the second block.
    assert (pool.allocate(45 * MIB), pool.reserved_bytes) == ((0, 45 * MIB), 80 * MIB)


def test_an_expandable_pool_maps_just_the_pages_of_its_blocks():
    pool, blocks, draw, page = ExpandablePool(small=False), [], random.Random(0), 20 * MIB
    for turn in range(2000):
        if blocks and draw.random() < 0.5:
            pool.release(*blocks.pop(draw.randrange(len(blocks))))
        else:
            blocks.append(pool.allocate(draw.randrange(2, 90) * MIB))
        if turn % 20 == 0:
            pool.empty_cache()
            used = {at for start, size in blocks for at in range(start // page, -(-(start + size) // page))}
            assert pool.reserved_bytes == len(used) * page
            assert all(start + size <= later for (start, size), (later, _) in pairwise(sorted(blocks)))
