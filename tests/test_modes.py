"""`frozen()` and `disabled()` in generators, whose blocks end in any order and in any thread."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest


def holding(block):
    with block():
        yield


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_latest_open_block_sets_the_mode(vit, order):
    modes = ["frozen", "disabled", "frozen"]
    generators = dict(enumerate(holding(getattr(vit, mode)) for mode in modes))
    for generator in generators.values():
        next(generator)
    for index in order:
        assert vit.mode == modes[max(generators)]
        generators.pop(index).close()
    assert vit.mode == "adapt"


def test_a_block_that_another_thread_ends_is_over(vit):
    next(generator := holding(vit.frozen))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(generator.close).result()
    assert vit.mode == "adapt"
