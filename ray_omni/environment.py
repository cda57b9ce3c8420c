"""Keeps Ray and the libraries around it from contacting anything but this machine and the model hub."""

import os
from pathlib import Path

from ray_omni.common.cache import cache_path, user_cache


def stay_local(*, keep_home: bool = False) -> None:
    """Set this process's environment. Call it before Ray, vLLM or ONNX Runtime is imported.

    With `keep_home`, start Ray only through `launcher.start_cluster`, which leaves out its dashboard process.
    """
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        # Ray reports that reporting is off, unless it has nowhere to.
        RAY_USAGE_STATS_REPORT_URL="",
        # Ray and vLLM find their own address by pointing a socket at a public one.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        ORT_DISABLE_TELEMETRY="1",
    )
    if Path("/sys/class/net/lo").exists():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # Without bytecode files, every worker starts several times slower.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if not keep_home:
        _move_home()


def _move_home() -> None:
    """Ray's dashboard process asks cloud metadata addresses where it runs, unless a file is in the home folder."""
    # The caches must stay where they are when the home folder moves.
    os.environ["XDG_CACHE_HOME"] = str(user_cache())
    os.environ.setdefault("HF_HOME", str(user_cache() / "huggingface"))
    home = cache_path("home")
    home.mkdir(parents=True, exist_ok=True)
    bootstrap = home / "ray_bootstrap_config.yaml"
    if not bootstrap.exists() or bootstrap.read_bytes() != b"{}\n":
        bootstrap.write_text("{}\n")
    os.environ["HOME"] = str(home)
