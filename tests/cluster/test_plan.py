"""Where replicas are placed, on paper."""

import json
import math
import random
from collections import Counter
from dataclasses import replace

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from ray_omni.cli import main
from ray_omni.cluster.pinning import actor_options
from ray_omni.common.errors import ConfigError
from ray_omni.engines.footprint import GIB, Footprint
from ray_omni.pipeline.settings import Placement
from ray_omni.placement.nodes import WHOLE, Demand
from ray_omni.placement.packing import NoRoom
from ray_omni.placement.planner import plan_on, plan_on_cards
from ray_omni.placement.search import place
from tests.support.shipped import DEPLOYMENT_FILES, PRESETS, args_and_nodes, node

QWEN3, SMALL, LARGE = "Qwen/Qwen3-Omni-30B-A3B-Instruct", "Qwen/Qwen2.5-Omni-3B", "Qwen/Qwen2.5-Omni-7B"


def cards_of(plan):
    return {
        assignment.demand.name: assignment.node.id + assignment.cards[0].id
        for assignment in plan.assignments
        if assignment.cards
    }


def assert_spare(plan):
    for assignment in (assignment for assignment in plan.assignments if assignment.cards):
        assert assignment.demand.need <= 0.9 * assignment.memory, assignment.demand.name


@pytest.mark.parametrize("path", DEPLOYMENT_FILES, ids=lambda path: path.stem)
@pytest.mark.slow
def test_each_deployment_file_fits_the_cards_that_it_names(published, path):
    assert ServeDeploySchema.model_validate(yaml.safe_load(path.read_text())).http_options.host == "127.0.0.1"
    args, nodes = args_and_nodes(path)
    family, named = published(args), nodes[0].cards
    assert bool(named) == (not path.stem.startswith("cpu"))
    plan = plan_on(family, Placement(), nodes)
    family.with_gpus(plan.gpus(family)).check()
    assert_spare(plan)
    assert not named or cards_of(plan).keys() == family.pools.keys()


@pytest.mark.parametrize("path", PRESETS, ids=lambda path: path.stem)
@pytest.mark.slow
@pytest.mark.extended
def test_each_preset_of_the_chart_fits_the_cards_that_it_names(published, path):
    args, nodes = args_and_nodes(path)
    family = published(args)
    assert_spare(plan := plan_on(family, family.settings.ingress, nodes))
    assert bool(cards_of(plan)) == (path.stem != "cpu")


@pytest.mark.parametrize(
    ("model", "sizes", "cards"),
    [
        (QWEN3, [79.1], "000"),
        (QWEN3, [22.0, 79.1], "100"),
        (QWEN3, [22.0, 79.1, 15], "102"),
        (SMALL, [22.0], "000"),
        (LARGE, [22.0, 22.0], "100"),
    ],
)
@pytest.mark.slow
def test_the_published_models_fit_with_no_other_key(published, model, sizes, cards):
    found = cards_of(plan_on_cards(published({"model": model}), sizes))
    assert "".join(found[name] for name in ("thinker", "talker", "vocoder")) == cards


@pytest.mark.parametrize(
    ("args", "sizes", "message"),
    [
        ({"model": QWEN3}, [44.3, 44.3], r"thinker needs 6\d.\d GiB on one card.* 6\d GiB or more; .*thinker.gpus=2"),
        ({"model": LARGE}, [22.0], r"no card has room left for the talker.* another card"),
        ({"model": SMALL, "stages.thinker.gpus": 0.3}, [22.0], r"more than its share.* stages.thinker.gpus=0.5\d"),
        ({"model": SMALL, "stages.thinker.gpus": 1}, [22.0], r"stages.vocoder.gpus=0, which runs it on the CPU"),
        ({"model": SMALL, "stages.thinker.max_image_tokens": 10**5}, [22.0], "thinker needs"),
    ],
)
@pytest.mark.slow
def test_a_model_that_cannot_fit_is_told_what_would_help(published, args, sizes, message):
    with pytest.raises(ConfigError, match=message):
        plan_on_cards(published(args), sizes)


def test_the_advice_to_split_a_thinker_works(published):
    plan = plan_on_cards(published({"model": QWEN3, "stages.thinker.gpus": 2}), [44.3, 44.3, 22.0])
    assert sorted(
        (assignment.demand.name, assignment.gpus == 2)
        for assignment in plan.assignments
        if assignment.cards and assignment.cards[0].id != "2"
    ) == [("thinker", True)]


def test_more_replicas_than_cards_leave_none_idle(published):
    family = published({"model": SMALL, "stages.talker.replicas": 2, "stages.vocoder.replicas": 2})
    plan = plan_on_cards(family, [22.0] * 4)
    assert len({card for assignment in plan.assignments for card in assignment.cards}) == 4
    assert {str(pool): gpus for pool, gpus in plan.gpus(family).items()}["thinker"] == 1


def test_only_what_is_free_counts(published):
    family = published({"model": SMALL})
    assert set(cards_of(plan_on(family, Placement(), [node("a", 79, free=0), node("b", 22)])).values()) == {"b0"}
    with pytest.raises(ConfigError, match=r"Other work holds 0.5 GPUs"):
        plan_on(family, Placement(), [node("a", 22, free=0.5)])


def test_whisper_makes_way_on_a_full_card(published):
    family = published({"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "stages.thinker.gpus": 1})
    assert cards_of(plan_on_cards(family, [15])).keys() == {"thinker"}
    assert cards_of(plan_on_cards(family, [15, 15])).keys() == {"thinker", "listener"}


@pytest.mark.parametrize(
    ("stages", "key"),
    [
        ({"thinker": {"gpus": 2}}, "stages.thinker.gpus"),
        ({"talker": {"gpus": 0.6, "replicas": 3}}, "stages.talker.gpus"),
        ({"thinker": {"prefill": {"accelerator_type": "H100"}}}, "stages.thinker.prefill.accelerator_type"),
        ({"vocoder": {"resources": {"audio": 1}}}, "stages.vocoder.resources"),
        ({"vocoder": {"cpus": 5}}, "stages.vocoder.cpus"),
        ({"talker": {"replicas": 3, "max_replicas_per_node": 1}}, "talker.max_replicas_per_node.* its 3 replicas"),
    ],
)
def test_a_placement_that_cannot_fit_names_its_key(published, qwen3, stages, key):
    with pytest.raises(ConfigError, match=key):
        plan_on(published({"model": str(qwen3), "stages": stages}), Placement(), [node("a", 22), node("b", 22)])


def test_ray_is_told_only_what_it_needs_to_know(published):
    def options(model, *nodes):
        return actor_options(plan_on(published({"model": model}), Placement(), nodes))

    assert not any(options(SMALL, node("a", 22, 22), node("b", 22)).values())
    pinned = options(QWEN3, node("a", 22), node("b", 79.1))
    assert list(pinned) == ["talker", "vocoder", "thinker"]
    assert [own["label_selector"]["ray.io/node-id"] for own in pinned.values()] == ["!in(b)", "!in(b)", "!in(a)"]
    assert pinned["thinker"]["fallback_strategy"] == [{"label_selector": {"ray.io/node-id": "!in(a)"}}]
    assert pinned["vocoder"]["fallback_strategy"] == [{"label_selector": {}}]
    mixed = options(QWEN3, node("a", 22, 79.1))
    assert json.loads(mixed["thinker"]["runtime_env"]["env_vars"]["RAY_OMNI_CARDS"]) == {"a": [["1"]]}


def random_case(rng):
    def cards():
        count, sizes = rng.choice([1, 1, 2, 4]), [8, 15, 22, 44, 79]
        return [rng.choice(sizes) for _ in range(count)] if rng.random() < 0.2 else [rng.choice(sizes)] * count

    def demand(name):
        footprint = Footprint(int(2 ** rng.uniform(-2, 5) * GIB), GIB, 0, rng.choice([0, 2**15]), 4096, 10**6)
        placement = Placement(replicas=rng.choice([1, 1, 1, 2, 3]), max_replicas_per_node=rng.choice([None] * 5 + [1]))
        return Demand(name, name, placement, rng.choice([None] * 8 + [0, 0.25, 0.5, 1, 2]), footprint)

    nodes = [node(str(n), *cards()) for n in range(rng.randint(1, 3))]
    if not nodes[0].is_mixed:
        nodes[0].resources["GPU"] -= rng.choice([0, 0, 0.25, 1])
    return [demand(str(n)) for n in range(rng.randint(1, 4))], nodes


def test_on_any_cluster_no_card_is_over_committed_and_no_stage_is_left_on_a_cpu():
    outcomes = Counter()
    for seed in range(1500):
        demands, nodes = random_case(random.Random(seed))
        sizes = [size for own in nodes for size in list(own.cards.values())[: int(own.resources["GPU"])]]
        are_simple = all(d.gpus is None and d.placement.replicas.min == 1 for d in demands)
        try:
            assignments = place(demands, nodes)
        except NoRoom:
            outcomes["refused"] += 1
            assert not (are_simple and sum(d.need for d in demands) < 0.99 * max(sizes, default=0)), seed
            continue
        assert Counter(assignment.demand for assignment in assignments) == {
            d: d.placement.replicas.min for d in demands
        }, seed
        held = Counter()
        for assignment in assignments:
            assert len(assignment.cards) == (
                1 if assignment.demand.gpus is None else math.ceil(assignment.demand.gpus)
            ), seed
            assert assignment.gpus == next(other.gpus for other in assignments if other.demand is assignment.demand), (
                seed
            )
            for card in assignment.cards:
                assert (
                    card.node is assignment.node and assignment.demand.need <= card.size * assignment.share / WHOLE
                ), seed
                footprint = assignment.demand.footprint
                cache = footprint.cache_tokens(assignment.memory) * footprint.token_bytes
                held[card] += footprint.weights + footprint.working + cache
        assert all(used <= card.size for card, used in held.items()), seed
        for own in nodes:
            assert (
                sum(assignment.gpus for assignment in assignments if assignment.node is own)
                <= own.resources["GPU"] + 1e-9
            ), seed
            counts = Counter(assignment.demand for assignment in assignments if assignment.node is own)
            assert all(count <= (d.placement.max_replicas_per_node or count) for d, count in counts.items()), seed
        sharing = [
            assignment.demand.need
            for assignment in assignments
            if sum(other.cards == assignment.cards for other in assignments) > 1
        ]
        outcomes["shared" if sharing else "apart"] += 1
        used = {(card.node, card.id) for card in held}
        whole = [own for own in nodes if own.resources["GPU"] == len(own.cards)]
        idle = [size for own in whole for name, size in own.cards.items() if (own, name) not in used]
        assert not (are_simple and sharing and idle and min(sharing) <= max(idle)), seed
    assert min(outcomes.values()) > 200 and len(outcomes) == 3


def test_the_command_needs_only_the_config_file(published, capsys):
    folder = published({"model": QWEN3}).checkpoint.name
    main(["plan", "--gpu-memory", "22.5,79.6", folder, "stages.talker.max_requests=8"])
    header, thinker, talker, *_ = (line.split() for line in capsys.readouterr().out.splitlines())
    assert {"card", "weights", "working", "cache", "requests"} <= set(header)
    assert thinker[:5] == ["thinker", "1", "(79.6)", "1", "59.08"] and talker[-2] == "8"
    with pytest.raises(SystemExit, match="What would help"):
        main(["plan", folder, "--gpu-memory", "22.5"])
    for wrong in "", "0", "nan", "24GB":
        with pytest.raises(SystemExit, match="2"):
            main(["plan", folder, "--gpu-memory", wrong])


def test_a_card_without_bfloat16_is_refused_unless_the_plan_is_for_float32(published):
    t4 = [replace(node("t4", 15), has_bfloat16=False)]
    model = {"model": "Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice"}
    with pytest.raises(ConfigError, match=r"^dtype: the \w+'s GPU has no bfloat16.*`dtype: float32`"):
        plan_on(published(model), Placement(), t4)
    plans = plan_on(published(model | {"dtype": "float32"}), Placement(), t4), plan_on_cards(published(model), [15])
    wide, narrow = (sum(own.demand.footprint.weights for own in plan.assignments if own.cards) for plan in plans)
    assert wide == 2 * narrow
