"""The plan on a real cluster of several nodes, whose GPUs exist in name only."""

import click
import pytest
from ray.serve import scripts

from ray_omni import Message, Request
from ray_omni.app import build
from ray_omni.cluster.planner import plan_on_cluster
from ray_omni.common.errors import ConfigError
from ray_omni.config import parse_config
from ray_omni.models.registry import open_family
from tests.support.toy import assert_woven

pytestmark = [pytest.mark.slow, pytest.mark.extended]

STAGES = {"shouter": {"gibibytes": 40}, "counter": {"gibibytes": 12}, "weaver": {"gibibytes": 2, "replicas": 2}}


@pytest.fixture
def nodes(cluster):
    cluster.undeploy()
    # Ray gives out a node's first card first, and that is the small one.
    made = {"small": cluster.add_worker([22], num_gpus=1), "mixed": cluster.add_worker([8, 79], num_gpus=2)}
    yield {node.node_id: name for name, node in made.items()}
    cluster.undeploy()
    cluster.remove_workers(*made.values())


def test_replicas_land_where_the_plan_says_and_leave_no_room_for_another_application(cluster, nodes, toy, caplog):
    def planned(stages):
        config = parse_config({"model": str(toy), "stages": stages})
        assignments = plan_on_cluster(open_family(config), config.ingress).assignments
        return sorted((s.demand.name, nodes[s.node.id], s.cards[0].id) for s in assignments if s.cards)

    plan = planned(STAGES)
    assert plan == [("counter", "small", "0"), ("shouter", "mixed", "1"), *[("weaver", "mixed", "0")] * 2]
    service = cluster.deploy(toy, stages=STAGES)
    replicas = [(name, replica) for name in STAGES for replica in service.replicas(name)]
    assert sorted((name, nodes[own["node"]], own["visible_devices"]) for name, own in replicas) == plan
    assert_woven(service.client.generate(Request([Message("user", "abc")])).text, "abc")

    assert planned(STAGES) == plan and "only in place of the application 'omni'" in caplog.text
    with pytest.raises(ConfigError, match="Other work holds"):
        build({"model": str(toy), "stages": {"shouter": {"gibibytes": 90}}})

    # `serve run` tells the application's name, so there is no doubt.
    with click.Context(scripts.run) as command:
        command.params = {"config_or_import_path": "ray_omni.app:build", "name": "omni"}
        caplog.clear()
        assert planned(STAGES) == plan and not caplog.text
        command.params["name"] = "second"
        with pytest.raises(ConfigError, match="Other work holds"):
            planned(STAGES)
