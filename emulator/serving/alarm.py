"""A timeout that others can bring forward, at a third of the cost of a SimPy interrupt."""

from math import inf

import simpy


class Alarm:
    def __init__(self, env: simpy.Environment) -> None:
        self._env = env
        self._event: simpy.Event | None = None
        self.time = inf

    def set(self, time: float) -> simpy.Event:
        """The event for one process to wait for."""
        env, self.time = self._env, time
        self._event = simpy.Timeout(env, max(time - env.now, 0)) if time < inf else simpy.Event(env)
        return self._event

    def advance(self, time: float) -> None:
        """Nothing happens if it has rung, or rings by then anyway."""
        old = self._event
        if time < self.time and old and old.callbacks:
            self.set(time).callbacks, old.callbacks = old.callbacks, []
