"""A whole family in one file, whose graph is like no real model's.

    ingress ─letters─┬─▶ shouter ─shouted (journaled)─┬─▶ weaver ─woven─▶ caller
                     └─▶ counter ─numbers─────────────┘

The shouter picks each letter's case with no seed, and the weaver adds a checksum of all the picks so far. So a reply
adds up only if nothing was lost, repeated, or picked a second time after a crash.
"""

import secrets
import time
from dataclasses import dataclass

import torch

from ray_omni import TextDelta
from ray_omni.engines.footprint import GIB, Footprint
from ray_omni.parts.family import Family
from ray_omni.parts.stage_spec import StageSpec
from ray_omni.pipeline.control.frontend import Frontend
from ray_omni.pipeline.control.model_info import ModelInfo
from ray_omni.pipeline.protocol.graph import INGRESS, Plan, StreamSpec, Work
from ray_omni.pipeline.settings import Pool
from ray_omni.pipeline.worker.stage import Stage


class ToySettings(Pool):
    #: How long a step takes, whatever its batch.
    step_s: float = 0
    #: What it would weigh on a GPU. With 0 it wants none.
    gibibytes: int = 0


@dataclass
class ToyParams:
    #: The stage ends the reply after this many letters.
    limit: int | None = None


class Mapper(Stage):
    """Each step makes one item of its output for each request, from one item of each input."""

    params_type = ToyParams

    def __init__(self, replica):
        super().__init__(replica.pool)
        self._step_s = replica.settings.step_s

    def _open(self, task):
        task.state = 0

    def _ready(self, task):
        return all(stream.start < stream.length or stream.complete for stream in task.inputs.values())

    def _advance(self, tasks):
        if self._step_s:
            time.sleep(self._step_s)
        for task in tasks:
            self.guard(task, self._map)
        return tasks

    def _map(self, task):
        taken = [stream.take(1) for stream in task.inputs.values()]
        has_ended = not all(map(len, taken))
        if has_ended or task.sent[self.output] == task.params.limit:
            self.emit(task, self.output, [], "stop" if has_ended else "length")
            self.finish(task)
        else:
            self.emit(task, self.output, self.make(task, *(items[0] for items in taken)))


class Shouter(Mapper):
    output = "shouted"

    def make(self, task, letter):
        picked, at = task.job.replay(self.output).items, task.sent[self.output]
        return picked[at : at + 1] or [secrets.choice([letter.upper(), letter.lower()])]


class Counter(Mapper):
    output = "numbers"

    def make(self, task, letter):
        return torch.tensor([ord(letter)])


class Weaver(Mapper):
    output = "woven"

    def make(self, task, shouted, number):
        task.state = _checksum(task.state, shouted)
        return [f"{shouted}:{int(number)}:{task.state} "]


def _footprint(replica):
    return Footprint(replica.settings.gibibytes * GIB, 0)


class Toy(Family, Frontend):
    def __init__(self, settings):
        super().__init__(settings)
        self.info = ModelInfo(settings.model, frozenset({"chat"}))
        stages = {"shouter": Shouter, "counter": Counter, "weaver": Weaver}
        own = {name: settings.stage_settings(name, ToySettings) for name in stages}
        self.declare(
            *(StageSpec(n, own[n], kind, _footprint if own[n].gibibytes else None) for n, kind in stages.items())
        )

    def frontend(self):
        return self

    def plan_chat(self, request):
        return self._plan(request.messages[-1].parts[0], None, request.thinker.max_tokens)

    def plan_speech(self, request, more):
        return self._plan(request.say, more, request.thinker.max_tokens)

    def _plan(self, text, more, limit):
        async def letters():
            yield list(text)
            if more:
                async for piece in more:
                    yield list(piece)

        window = self.settings.flow.tokens_ahead
        streams = [
            StreamSpec("letters", INGRESS, ["shouter", "counter"], window=window),
            StreamSpec("shouted", "shouter", ["weaver"], journaled=True, window=window),
            StreamSpec("numbers", "counter", ["weaver"], window=window),
            StreamSpec("woven", "weaver", window=window, to_event=lambda items: TextDelta("".join(items), [])),
        ]
        work = {"shouter": Work(ToyParams()), "counter": Work(ToyParams()), "weaver": Work(ToyParams(limit))}
        return Plan(work, streams, {"letters": letters()})


def _checksum(so_far, letter):
    return (31 * so_far + ord(letter)) % 9973


def assert_woven(reply_text, letters):
    checksum, threads = 0, [thread.split(":") for thread in reply_text.split()]
    assert "".join(shouted for shouted, _, _ in threads).lower() == letters
    for (shouted, number, total), letter in zip(threads, letters, strict=True):
        checksum = _checksum(checksum, shouted)
        assert (int(number), int(total)) == (ord(letter), checksum)
