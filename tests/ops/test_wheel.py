"""What an install outside the checkout gets."""

import configparser
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[2]


def test_the_wheel_holds_the_whole_package_and_its_command(tmp_path):
    (path,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(path) as wheel:
        (metadata,) = {name.partition("/")[0] for name in wheel.namelist()} - {"ray_omni"}
        packed = {name for name in wheel.namelist() if name.startswith("ray_omni/")}
        entry_points = configparser.ConfigParser()
        entry_points.read_string(wheel.read(f"{metadata}/entry_points.txt").decode())
    # The builder obeys .gitignore, so a pattern there can drop a file that works in the checkout.
    files = [file for file in (ROOT / "ray_omni").rglob("*") if file.is_file() and "__pycache__" not in file.parts]
    assert packed == {file.relative_to(ROOT).as_posix() for file in files}
    assert {"ray_omni/api/playground/index.html", "ray_omni/py.typed"} <= packed
    assert entry_points["console_scripts"]["ray-omni"] == "ray_omni.cli:main"
