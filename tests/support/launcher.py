"""`ray-omni serve deployments/cpu.yaml` as a child process, which the tests of the CPU default share."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.cluster import ROOT, wait_until
from tests.support.hearing import CPU_DEFAULT, whisper
from tests.support.packages import installed
from tests.support.ports import free_port
from tests.support.rig import family_of
from tests.support.startup import fixed_seed


class Launcher:
    def __init__(self, folder):
        self._folder, self._process = folder, None
        # With its files fetched first, it has no reason to connect to anything beyond this machine.
        family = family_of(CPU_DEFAULT)
        family.frontend()
        family.download()
        whisper()
        # The Ray Data example runs on its cluster.
        path = os.pathsep.join([os.environ["PYTHONPATH"], str(installed("ray-data"))])
        self.environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": path, "HOME": str(folder)}
        self.environment[fixed_seed.VARIABLE] = "1"
        del self.environment["RAY_worker_niceness"]
        # The server does not need this. If it ever starts Ray's dashboard again, a test fails and nothing is contacted.
        (folder / "ray_bootstrap_config.yaml").write_text("{}\n")

    def running(self):
        """The process, with its `url` and `log`. It is started again if a test has stopped it."""
        if self._process is None or self._process.poll() is not None:
            port, log = free_port(), self._folder / "log"
            command = [Path(sys.executable).with_name("ray-omni"), "serve", ROOT / "deployments/cpu.yaml"]
            # An answer is then the same each time, unless its request gives a temperature.
            command.append("stages.thinker.generation_config.do_sample=false")
            with log.open("w") as file:
                process = subprocess.Popen(
                    [*command, "--port", str(port)], cwd=self._folder, stdout=file, stderr=file, env=self.environment
                )
            process.url, process.log, self._process = f"http://127.0.0.1:{port}", log, process
            wait_until(lambda: "Ready at" in log.read_text() or process.poll() is not None, 500)
            assert process.poll() is None, log.read_text()
        return self._process

    def close(self):
        if self._process:
            self._process.terminate()
            self._process.wait()
