"""Interrupts the main thread, by real signals or at each place in turn where a handler can run."""

import contextlib
import inspect
import itertools
import random
import signal
import sys
import threading
import traceback

from harness import no_collection


class Interrupter:
    """Raises `kind` as a signal handler would, and fails if that very exception does not arrive."""

    def __init__(self, kind):
        self._kind, self._raised = kind, None
        self.count = 0

    def _raise(self):
        self._raised = self._kind("from the handler")
        self.count += 1
        raise self._raised

    # Python drops what is raised in other libraries' gc callbacks, and in finalizers.
    @no_collection()
    def _run(self, arm, call, disarm):
        """Returns whether the call was interrupted."""
        self._raised = None
        try:
            try:
                arm()
                call()
            finally:
                disarm()
        except BaseException as error:
            if error is not self._raised:
                raise
            return True
        assert self._raised is None, "swallowed: " + "".join(
            traceback.format_exception(self._raised)
        )
        return False

    def at_place(self, place, call):
        """A handler runs as a function starts, and as a call of C code returns."""
        places = itertools.count()

        def profile(frame, event, argument):
            # For a generator, this event also reports that it is being closed.
            starts = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
            if (starts or event == "c_return") and _in_sdk(frame) and next(places) == place:
                self._raise()

        return self._run(lambda: sys.setprofile(profile), call, lambda: sys.setprofile(None))

    def everywhere(self, call, before=lambda: None, after=lambda: None, every=1):
        """Interrupt `call` at its first place, then at its second, until it has no more.

        A call with very many places can be interrupted at only `every` nth one.
        """
        for place in itertools.count(0, every):
            before()
            if not self.at_place(place, call):
                assert place > 10
                return
            after()

    @contextlib.contextmanager
    def signals(self, longest=0.001):
        """Gives a function that makes a call while a signal is due, and says if it came."""
        rng, armed = random.Random(0), False

        def handler(number, frame):
            if armed and _in_sdk(frame):
                self._raise()
            if armed:
                arm()

        def arm():
            nonlocal armed
            armed = True
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, longest))

        def disarm():
            nonlocal armed
            armed = False

        # The timer is also that of the test's own timeout.
        assert threading.current_thread() is threading.main_thread()
        timer = signal.setitimer(signal.ITIMER_REAL, 0)
        usual = signal.signal(signal.SIGALRM, handler)
        try:
            yield lambda call: self._run(arm, call, disarm)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, usual)
            signal.setitimer(signal.ITIMER_REAL, *timer)


def _in_sdk(frame):
    while frame is not None and not frame.f_globals.get("__name__", "").startswith("replayhub."):
        frame = frame.f_back
    return frame is not None
