"""What a replica imports sets how soon it starts."""

import pickle
import subprocess
import sys

import pytest

from tests.support.hearing import CPU_DEFAULT
from tests.support.rig import family_of

pytestmark = pytest.mark.slow

PROGRAM = """
import pickle
import sys
import ray_omni.app

recipe, settings = pickle.load(sys.stdin.buffer)
recipe(settings)
print(*sorted({"transformers", "numba", "torch._dynamo", "opentelemetry.exporter.otlp"} & set(sys.modules)))
"""


def test_a_replica_makes_the_default_family_without_what_only_some_replicas_need():
    family = family_of(CPU_DEFAULT)
    given = pickle.dumps((family.recipe(), family.settings))
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], input=given).split() == []


def test_a_client_and_serves_proxy_need_no_torch():
    subprocess.check_call(
        [sys.executable, "-c", "import sys, ray_omni.client, ray_omni.proxy; sys.exit('torch' in sys.modules)"]
    )
