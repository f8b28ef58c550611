"""N-step returns, and the discounts that go with them."""

import numpy as np

from replayhub.protocol.data.arrays import Leaf, pack
from replayhub.protocol.data.fields import Shape
from replayhub.protocol.data.leaves import pack_leaf

from ..episodes.links import Links
from ..kernels import Floats, Ints, kernel
from ..storage.columns import Columns
from .queries import Query


@kernel("void(i8[:, ::1], f8[:, ::1], f8, f8[::1], i8[::1], f8[::1])")
def _discount(
    steps: Ints, rewards: Floats, gamma: float, sums: Floats, last: Ints, factors: Floats
) -> None:
    """For each row of steps: its discounted reward, its last step, and gamma ** its length."""
    for row in range(len(steps)):
        total, factor, last[row] = 0.0, 1.0, -1
        for column in range(steps.shape[1]):
            if steps[row, column] < 0:
                break
            total += factor * rewards[row, column]
            factor *= gamma
            last[row] = steps[row, column]
        sums[row], factors[row] = total, factor if last[row] >= 0 else 0.0


class Returns:
    """For steps of the shape `lead`. `fill` writes the values of `reward` and `discounts`."""

    def __init__(self, query: Query, columns: Columns, links: Links, lead: Shape) -> None:
        assert query.request.gamma is not None
        self._gamma, self._n_step = query.request.gamma, query.request.n_step or 1
        self._columns, self._links, self._roles = columns, links, columns.layout.roles
        self._discounts = np.empty(lead, np.float32)
        # With the sums, the last steps and the reward, it holds at most this much.
        self.discounts, self.nbytes = pack(self._discounts), 36 * self._discounts.size
        self._factors = np.empty(self._discounts.size)
        # None where the stored reward is the return.
        self.reward: Leaf | None = None
        if self._n_step == 1:
            return
        path = self._roles.reward
        assert path is not None, "the query was checked"
        self._sums, self._last = np.empty(len(self._factors)), np.empty(lead, np.int64)
        sums = self._sums.reshape(lead)
        self._sent_sums = sums[:, 0] if path in query.first_only else sums
        field = columns.layout.columns[path]
        # A sum fits neither an integer nor, closely enough, a 16-bit float.
        self._summed = np.empty(self._sent_sums.shape, "f8" if field.dtype == "float64" else "f4")
        self.reward = pack_leaf(path, self._summed.reshape(self._summed.shape + field.shape))

    def fill(self, steps: Ints) -> Ints:
        """Returns the last step of each return."""
        if self.reward is None:
            last = steps
            np.multiply(steps.reshape(-1) >= 0, self._gamma, out=self._factors)
        else:
            last = self._sum(steps, self.reward)
        if self._roles.terminated is not None:
            self._factors[self._columns.take(self._roles.terminated, last).astype(bool).ravel()] = 0
        self._discounts.ravel()[:] = self._factors
        return last

    @np.errstate(invalid="ignore", over="ignore")
    def _sum(self, steps: Ints, reward: Leaf) -> Ints:
        ahead = self._links.walk(steps.ravel(), self._n_step)
        rewards = self._columns.take(reward.path, ahead).astype(np.float64).reshape(ahead.shape)
        _discount(ahead, rewards, self._gamma, self._sums, self._last.ravel(), self._factors)
        self._summed[...] = self._sent_sums
        return self._last
