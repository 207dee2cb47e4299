"""Waiting for a time on the shared clock."""

from math import inf

import simpy

INSTANT = 1e-9
"""Seconds within which two events count as simultaneous, so that rounding never orders them."""


def at(env: simpy.Environment, time: float, value: object = None) -> simpy.Timeout:
    """A timeout for that time, or for now if the clock is past it."""
    delay = time - env.now
    return simpy.Timeout(env, delay if delay > 0.0 else 0.0, value)


class Alarm:
    """A timeout that others can bring forward, at a third of the cost of a SimPy interrupt."""

    def __init__(self, env: simpy.Environment) -> None:
        self._env = env
        self._event: simpy.Event | None = None
        self.time = inf

    def set(self, time: float) -> simpy.Event:
        """The event for one process to wait for."""
        self.time = time
        self._event = at(self._env, time) if time < inf else simpy.Event(self._env)
        return self._event

    def advance(self, time: float) -> None:
        """Nothing happens if it has rung, or rings by then anyway."""
        old = self._event
        if time < self.time and old and old.callbacks:
            self.set(time).callbacks, old.callbacks = old.callbacks, []
