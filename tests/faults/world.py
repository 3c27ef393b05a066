"""A virtual clock, and a network that loses, repeats and delays messages. One seed decides all of it."""

from collections import Counter
from heapq import heappop, heappush
from itertools import count
from random import Random

LATEST_MS = 20_000
# After this long with a frozen or deposed leader, a caller turns to another.
SILENCE_MS = 9_000


class World:
    def __init__(self, seed, narrate=False):
        self.dice = Random(seed)
        self.now_ms = 1_000_000_000
        self.faulty = True
        self.faults = Counter()
        self._narrate = narrate
        self._events, self._order = [], count()

    def say(self, *words):
        if self._narrate:
            print(f"{self.now_ms / 1000 - 1e6:9.3f}", *words)

    def fault(self, kind, *words):
        self.faults[kind] += 1
        self.say("FAULT", kind, *words)

    def after(self, delay_ms, action, *args):
        heappush(self._events, (self.now_ms + delay_ms, next(self._order), action, args))

    def run_for(self, ms):
        until_ms = self.now_ms + ms
        while self._events and self._events[0][0] <= until_ms:
            self.now_ms, _, action, args = heappop(self._events)
            action(*args)
        self.now_ms = until_ms

    def _delay_ms(self):
        if self.faulty and self.dice.random() < 0.04:
            self.faults["late message"] += 1
            return int(self.dice.random() * LATEST_MS)
        return 1 + int(self.dice.random() * 40)

    def send(self, action, *args):
        luck = self.dice.random() if self.faulty else 1
        if luck < 0.04:
            self.faults["lost message"] += 1
            return
        self.after(self._delay_ms(), action, *args)
        if luck < 0.08:
            self.faults["repeated message"] += 1
            self.after(int(self.dice.random() * LATEST_MS), action, *args)


class Stream:
    """One direction of a connection. It keeps its order, and what is on its way when it breaks may still arrive."""

    def __init__(self, world):
        self._world, self._last_ms = world, 0

    def send(self, action, *args):
        world = self._world
        slow = world.faulty and world.dice.random() < 0.04
        self._last_ms = max(self._last_ms, world.now_ms + 1 + int(world.dice.random() * (3_000 if slow else 40)))
        world.after(self._last_ms - world.now_ms, action, *args)
