"""Callers that repeat a request under one id until it is acknowledged."""

from itertools import count

from moorage.model.value import replace

RETRY_MS = 2_000


class Calls:
    def __init__(self, world, hosts, promises):
        self._world, self._hosts, self._promises = world, hosts, promises
        self._ids = count(1)
        self.unanswered = set()

    def call(self, request, then=lambda response, term: None):
        request = replace(request, request_id=f"r{next(self._ids)}")
        self.unanswered.add(request.request_id)
        self._promises.requested(request)
        self._try(request, then)

    def _try(self, request, then):
        if request.request_id not in self.unanswered:
            return
        world = self._world

        def reply(response, term):
            self._promises.acknowledged(request, response)
            world.send(self._answered, request, then, response, term)

        def arrive():
            # Any replica that believes that it leads may get it, directly or by way of a standby.
            if terms := [each.term for each in self._hosts if each.term and each.process.reachable]:
                term = world.dice.choice(terms)
                term.deliver(term.call, request, reply)

        world.send(arrive)
        world.after(RETRY_MS, self._try, request, then)

    def _answered(self, request, then, response, term):
        if request.request_id in self.unanswered:
            self.unanswered.remove(request.request_id)
            then(response, term)


class Operator:
    """Makes one change at a time, so that the last one asked for is the one that stands."""

    def __init__(self, calls):
        self._calls, self._queued = calls, []

    def apply(self, request):
        self._queued.append(request)
        if len(self._queued) == 1:
            self._calls.call(request, self._next)

    def _next(self, *_):
        self._queued.pop(0)
        if self._queued:
            self._calls.call(self._queued[0], self._next)
