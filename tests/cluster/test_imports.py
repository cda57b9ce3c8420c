"""What a replica imports sets how soon it starts."""

import subprocess
import sys

import pytest

from tests.support.hearing import CPU_DEFAULT

pytestmark = pytest.mark.slow

PROGRAM = f"""
import sys
import ray_omni.app
from ray_omni.config import parse_config
from ray_omni.models import open_family

open_family(parse_config({{"model": {CPU_DEFAULT!r}}}))
print(*sorted({{"transformers", "numba", "torch._dynamo", "opentelemetry.exporter.otlp"}} & set(sys.modules)))
"""


def test_the_default_family_opens_without_what_only_some_replicas_need():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).split() == []


def test_a_client_and_serves_proxy_need_no_torch():
    subprocess.check_call(
        [sys.executable, "-c", "import sys, ray_omni.client, ray_omni.proxy; sys.exit('torch' in sys.modules)"]
    )
