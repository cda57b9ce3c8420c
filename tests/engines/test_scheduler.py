"""The block pool and the scheduler alone, under seeded random work, against a plain model of the cache."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from ray_omni.engines.torch import scheduler as scheduling
from ray_omni.engines.torch.blocks import BLOCK_SIZE, BlockPool
from ray_omni.engines.torch.scheduler import LONGEST_STEP_S, PACED_STEP_S, STALLED_S, Scheduler, Seq


@pytest.mark.parametrize("seed", range(30))
def test_a_block_is_handed_out_only_when_free_and_shared_only_with_its_own_content(seed):
    draw, pool = random.Random(seed), BlockPool(6)
    held, content, hits = [], {}, 0
    for _ in range(400):
        digest, action = bytes([draw.randrange(10)]), draw.choice(["take", "share", "release"])
        if action == "take" and pool.free:
            block = pool.take()
            assert 1 <= block <= pool.total and block not in held
            held.append(block)
            content[block] = draw.choice([digest, None])
            if content[block]:
                pool.publish(block, digest)
        elif action == "share" and (block := pool.share(digest)) is not None:
            assert content[block] == digest
            held.append(block)
            hits += 1
        elif action == "release":
            draw.shuffle(held)
            pool.release([held.pop() for _ in held[: draw.randint(1, 3)]])
        assert (pool.used, pool.free) == (len(set(held)), pool.total - len(set(held)))
    assert hits


def test_a_prefix_loses_its_tail_before_its_head():
    pool = BlockPool(3)
    blocks = [pool.take() for _ in range(3)]
    for block in blocks:
        pool.publish(block, bytes([block]))
    pool.release(blocks)
    assert pool.take() == blocks[2] and [pool.share(bytes([block])) for block in blocks] == [*blocks[:2], None]


@pytest.mark.parametrize("seed", range(30))
def test_every_sequence_finishes_and_reads_only_its_own_prefix(monkeypatch, seed):
    draw, clock = random.Random(seed), SimpleNamespace(now=1.0)
    monkeypatch.setattr(scheduling, "time", SimpleNamespace(monotonic=lambda: clock.now))
    budget, caches = draw.choice([5, 16, 70]), seed % 3 > 0
    scheduler, openings = Scheduler(8, budget, caches), [[token] * 40 for token in range(2)]
    prompts = [draw.choice(openings) + draw.choices(range(9), k=draw.randint(1, 30)) for _ in range(14)]
    waiting = [Seq(str(number), len(prompt), identity=prompt) for number, prompt in enumerate(prompts)]
    ends = {seq.key: seq.length + draw.randint(20, 50) for seq in waiting}
    #: What each slot holds: all the tokens that its key and value were computed from.
    cache, stalled_until = {}, Counter()

    for _ in range(20_000):
        if not (waiting or scheduler.seqs):
            break
        clock.now += STALLED_S / 10
        if waiting and draw.random() < 0.2:
            scheduler.add(waiting.pop())
        for key in scheduler.seqs:
            if draw.random() < 0.02:
                stalled_until[key] = clock.now + draw.uniform(0, 3 * STALLED_S)
        runnable = [seq for seq in scheduler.seqs.values() if stalled_until[seq.key] < clock.now]
        spans = scheduler.schedule(runnable)
        assert sum(end - start for _, start, end in spans) <= budget
        holders = Counter(block for seq in scheduler.seqs.values() for block in seq.blocks)
        assert scheduler.pool.used == len(holders)
        for seq, start, end in spans:
            assert seq in runnable and seq.computed == start < end <= seq.length
            assert all(cache[seq.slot(n)] == seq.identity[: n + 1] for n in range(start))
            assert all(holders[seq.blocks[n // BLOCK_SIZE]] == 1 for n in range(start, end))
            cache.update({seq.slot(n): seq.identity[: n + 1] for n in range(start, end)})
        for span in spans:
            scheduler.commit(span)
            if span.end == ends[span.seq.key]:
                scheduler.remove(span.seq.key)
            elif span.end == span.seq.length:
                span.seq.identity.append(draw.randrange(9))
                span.seq.length += 1

    assert not (waiting or scheduler.seqs) and scheduler.pool.free == scheduler.pool.total
    assert scheduler.preemptions and bool(scheduler.cached_tokens) == caches


class Simulation:
    """A scheduler on a device that takes `token_s` for each token."""

    def __init__(self, monkeypatch, positions, token_s=1e-5):
        self.now, self.token_s, self.ends, self.finished = 1.0, token_s, {}, []
        monkeypatch.setattr(scheduling, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.scheduler = Scheduler(positions // BLOCK_SIZE, 512, False)

    def add(self, key, prompt, new):
        self.scheduler.add(Seq(key, prompt))
        self.ends[key] = prompt + new

    def step(self):
        spans = self.scheduler.schedule(list(self.scheduler.seqs.values()))
        seconds = self.token_s * sum(end - start for _, start, end in spans)
        self.now += seconds
        for span in spans:
            self.scheduler.commit(span)
            if span.end == self.ends[span.seq.key]:
                self.scheduler.remove(span.seq.key)
                self.finished.append(span.seq.key)
            span.seq.length += span.end == span.seq.length
        return seconds


@pytest.mark.parametrize("positions", [32_768, 65_536], ids=["waiting for blocks", "being computed"])
def test_a_short_prompt_passes_a_giant(monkeypatch, positions):
    device = Simulation(monkeypatch, positions)
    device.add("stream", 1000, 500)
    device.step(), device.step()
    device.add("giant", 32_000, 1)
    device.step()
    device.add("hi", 10, 3)
    for _ in range(4):
        device.step()
    assert device.finished == ["hi"] and not device.scheduler.preemptions


@pytest.mark.parametrize(("positions", "prompt"), [(32_768, 900), (32_768, 20), (10**6, 900)])
def test_a_giant_finishes_though_others_never_stop_coming(monkeypatch, positions, prompt):
    device = Simulation(monkeypatch, positions, token_s=2e-4)
    device.add("stream", 1000, 50)
    device.add("giant", 32_700, 1)
    for number in range(1500):
        device.add(str(number), prompt, 60)
        device.step()
        if "giant" in device.finished:
            break
    assert "giant" in device.finished and number > 50


@pytest.mark.parametrize("token_s", [2e-4, 1e-3])
def test_a_long_prompt_takes_short_steps_only_beside_a_running_stream(monkeypatch, token_s):
    device = Simulation(monkeypatch, 32_768, token_s)
    device.add("stream", 10, 20)
    device.step()
    device.add("giant", 30_000, 1)
    beside = [device.step() for _ in range(20)]
    assert device.finished == ["stream"]
    assert max(beside) < 1.1 * PACED_STEP_S and min(beside[2:]) > 0.8 * PACED_STEP_S
    assert device.step() == pytest.approx(min(512 * token_s, LONGEST_STEP_S), rel=0.03)
