"""The real pipeline in process and on one thread, so that a test can step it and meddle with its messages."""

import asyncio
import shutil
from functools import cache

import torch
from safetensors.torch import load_file, save_file

from ray_omni import Request
from ray_omni.config import parse_config
from ray_omni.models.registry import open_family
from ray_omni.models.shared.qwen_omni.family import QwenFamily
from ray_omni.pipeline import channel
from ray_omni.pipeline.connector import InlineConnector
from ray_omni.pipeline.local import LocalPipeline
from ray_omni.pipeline.worker.loop import Worker

CPU = torch.device("cpu")


@cache
def _loaded(model):
    return open_family(parse_config({"model": model}))


def family_of(model, **args):
    """Shares the slow parts, the processor and the tokenizer, between tests."""
    family = open_family(parse_config({"model": str(model), **args}))
    if isinstance(family, QwenFamily):
        shared = _loaded(str(model)).thinker
        family.thinker.processor = shared.processor
        family.thinker.chat = shared.chat
    return family


def prompt_of(family, messages):
    return family.frontend().plan(Request(messages)).work["thinker"].params.prompt


class Rig(LocalPipeline):
    def __init__(self, model, *, device=CPU, through=InlineConnector, **args):
        self.connector = through()
        self.family = family = family_of(model, **args)
        #: Given an address and a message, returns the messages to deliver in its place.
        self.tamper = lambda address, message: [message]
        #: The pools that do not step.
        self.held = set()
        stages = [family.build_stage(pool, device) for pool in family.pools]
        super().__init__(family.frontend(), family.settings.flow, stages)

    def stage(self, pool):
        return self.workers[pool].stage

    def runner(self, pool):
        return (self.stage(pool).engine if pool.startswith("thinker") else self.stage(pool)).runner

    async def _off_loop(self, work, *args):
        """No thread plans, so how many turns a request takes to start does not depend on the machine's pace."""
        return work(*args)

    def connect(self, address):
        return channel.Channel(address, self.connector, self.transport)

    def transport(self, address, keys, parcel):
        for message in channel.unpack(self.connector, parcel):
            self.deliver(address, self.tamper(address, message))

    def deliver(self, address, messages):
        super().transport(address, [message.key for message in messages], channel.pack(self.connector, messages))

    def crash(self, pool):
        """The replica dies with all that it holds, and a new one takes its place."""
        dead = self.workers[pool]
        self.workers[pool] = Worker(self.family.build_stage(pool, CPU), self.connect(pool))
        dead.fault = SystemExit()
        dead.evict()

    async def turn(self):
        moved = [self.workers[pool].turn() for pool in self.pools if pool not in self.held]
        await asyncio.sleep(0 if any(moved) else 0.0005)

    async def until(self, condition, each_turn=lambda: None):
        async with asyncio.timeout(300):  # It only ends a test that has failed.
            while not condition():
                each_turn()
                await self.turn()

    async def idle(self, turns=30):
        for _ in range(turns):
            await self.turn()

    def begin(self, request, more=None):
        return asyncio.create_task(self.generate(request, more))

    async def run(self, *requests, each_turn=lambda: None):
        """Replies, or the errors that came in their place."""
        calls = list(map(self.begin, requests))
        await self.until(lambda: all(call.done() for call in calls), each_turn)
        return [call.exception() or call.result() for call in calls]

    async def one(self, request, **options):
        (reply,) = await self.run(request, **options)
        if isinstance(reply, Exception):
            raise reply
        return reply

    async def assert_empty(self):
        await self.idle(5)
        assert self.in_flight == 0
        for pool, worker in self.workers.items():
            report = worker.report()
            assert (report["leases"], report["in_flight"], report["kv_blocks_used"]) == (0, 0, 0), pool
            if "kv_blocks_total" in report:
                scheduler = self.runner(pool).scheduler
                assert not scheduler.seqs and scheduler.pool.free == scheduler.pool.total, pool


def edited_copy(folder, destination, edit):
    """A copy of a checkpoint, after `edit` has changed each shard's dict of tensors."""
    shutil.copytree(folder, destination, dirs_exist_ok=True)
    for shard in destination.glob("*.safetensors"):
        tensors = load_file(folder / shard.name)
        edit(tensors)
        save_file(tensors, shard, {"format": "pt"})
    return destination
