"""The worst that a network may do to a `Rig`'s messages."""

import random
from dataclasses import replace

from ray_omni.pipeline.protocol.messages import Abort, Chunk


class Chaos:
    """Cuts chunks up, sends some twice, delivers everything late and shuffled, and pauses stages."""

    def __init__(self, rig, seed):
        self.rig, self.random, self.in_transit = rig, random.Random(seed), []
        rig.tamper = self.intercept

    def intercept(self, address, message):
        messages = [message]
        if isinstance(message, Chunk) and len(message.items) > 1:
            at = self.random.randrange(1, len(message.items))
            head = replace(message, items=message.items[:at], finish=None, total=None)
            again = self.random.randint(0, at)
            messages = [head, replace(message, offset=message.offset + again, items=message.items[again:])]
        self.in_transit += [(address, n) for n in messages for _ in range(self.random.choice([1, 1, 1, 2]))]
        return []

    def turn(self):
        self.random.shuffle(self.in_transit)
        for _ in range(self.random.randint(0, len(self.in_transit))):
            address, message = self.in_transit.pop()
            self.rig.deliver(address, [message])
        self.rig.held = {pool for pool in self.rig.pools if self.random.random() < 0.3}

    async def end(self):
        """The aborts go first, so that the stragglers come to requests that are gone."""
        await self.rig.idle(3)
        self.rig.tamper, self.rig.held = lambda address, message: [message], set()
        for address, message in sorted(self.in_transit, key=lambda sent: not isinstance(sent[1], Abort)):
            self.rig.deliver(address, [message])
