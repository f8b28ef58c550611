"""How many of a batch's draws each shard makes."""

from types import SimpleNamespace

import numpy as np
import pytest

from replayhub._backends.sharded.sampling.splitting import counts


def shards(masses, stratified):
    return [SimpleNamespace(mass=mass, replace=True, stratified=stratified) for mass in masses]


@pytest.mark.parametrize("stratified", [True, False])
def test_each_draw_goes_to_the_shard_that_has_its_place_in_the_mass(stratified):
    rng = np.random.default_rng(0)
    for seed in range(200):
        masses = rng.permutation([1, *rng.random(5) * rng.integers(0, 2, 5)])
        n, twin = int(rng.integers(1, 300)), np.random.default_rng(seed)
        places = (np.arange(n) + twin.random()) / n if stratified else twin.random(n)
        owners = masses.cumsum().searchsorted(places * masses.sum(), "right")
        got = counts(shards(masses, stratified), n, np.random.default_rng(seed))
        assert got == np.bincount(owners, minlength=6).tolist()


@pytest.mark.parametrize("stratified", [True, False])
@pytest.mark.parametrize("number", [0.0, 1 - 2**-53])
def test_rounding_gives_no_draw_to_a_shard_without_mass(stratified, number):
    rng = SimpleNamespace(random=lambda n=(): np.full(n, number)[()])
    got = counts(shards([0, 0.1, 0, 0.2, 0], stratified), 1000, rng)
    assert (got[::2], sum(got)) == ([0, 0, 0], 1000)
