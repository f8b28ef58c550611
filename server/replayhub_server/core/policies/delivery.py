"""Which items can be drawn, and what a draw does to them."""

from msgspec.structs import replace

from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.errors import InvalidRequestError
from replayhub.protocol.messages import FIRST_SAMPLERS, DeliveryTraits

from ..change import Change, Counters
from ..episodes.index import Episodes
from ..episodes.windows import Window
from ..index.slots import Items
from ..kernels import Ints, tally
from ..system_columns import SYSTEM_COLUMNS, TIMES_SAMPLED
from .eviction import EVICTIONS, Eviction
from .rules import Feature
from .samplers import SAMPLERS, Sampler


class DeliveryPolicy:
    """A buffer's sampler, eviction rule and `max_times_sampled`, which never change.

    Other code asks this object, or its `traits`, instead of looking at those options. It holds
    no items, so it also serves to check the options before a buffer exists.
    """

    def __init__(self, sampler: str, eviction: str, max_times_sampled: int | None) -> None:
        self._sampler, self._eviction = SAMPLERS[sampler], EVICTIONS[eviction]
        self._max_times_sampled = max_times_sampled
        # The options as error messages name them.
        self.sampler_option = f"sampler={sampler!r}"
        self.eviction_option = f"eviction={eviction!r}"
        self.consuming_option = f"max_times_sampled={max_times_sampled}"
        self.traits = DeliveryTraits(
            consumes=max_times_sampled is not None,
            blocks=self._eviction is None,
            by_mass=self._sampler.by_mass,
            order=self._sampler.order,
            must_confirm=sampler not in FIRST_SAMPLERS,
        )

    def why_distinct(self) -> str | None:
        """The option that rules out drawing with replacement, if any."""
        if not self.traits.random:
            return self.sampler_option
        return self.consuming_option if self.traits.consumes else None

    def require(self, feature: Feature, option: str, buffer: str | None = None) -> None:
        """Refuse `option`, which asks for `feature`, if the sampler or eviction rule cannot."""
        if reason := self._sampler.why_unsupported(feature):
            rule = self.sampler_option
        elif self._eviction and (reason := self._eviction.why_unsupported(feature)):
            rule = self.eviction_option
        else:
            return
        where = "" if buffer is None else f" of buffer {buffer!r}"
        raise InvalidRequestError(f"{option} cannot work with {rule}{where}: {reason}")

    def sampler(self, slots: Items, episodes: Episodes, window: Window | None = None) -> Sampler:
        """A sampler over the items that can be drawn: alone, or as the start of `window`."""
        return self._sampler(slots if window is None else episodes.window_starts(window))

    def eviction(self, slots: Items) -> Eviction | None:
        """None if stores wait for room."""
        return self._eviction(slots) if self._eviction else None

    def plan_draw(
        self, drawn: Ints, system: dict[str, NDArrayAny], counters: Counters, steps: int, noise: int
    ) -> Change:
        """For a batch that counts as `steps` samples, and used `noise` random numbers.

        `system` has each system column's values in the slots `drawn`, and gets their new ones.
        """
        draws = tally(drawn)
        for name, values in system.items():
            values[:] = SYSTEM_COLUMNS[name].on_draw(values, draws, counters)
        limit = self._max_times_sampled
        consumed = None if limit is None else drawn[system[TIMES_SAMPLED] >= limit]
        counters = replace(
            counters,
            draws=counters.draws + noise,
            sampled=counters.sampled + steps,
            consumed=counters.consumed + (0 if consumed is None else len(consumed)),
        )
        return Change(
            counters, drawn, system=system, removed=consumed, persistent=limit is not None
        )
