"""The manual's own examples run as they are written, and its links and paths lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from ray_omni import cli
from ray_omni.cli.options import local_args
from ray_omni.config import parse_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
#: These pages' examples are for the CPU default. Each page's run in order, in one folder and one Python process.
RUNNABLE = ["README.md", "api.md", "files.md", "operating.md", "python.md", "reading.md", "realtime.md", "tools.md"]
#: These start a server or need a cluster, so they are not run. Another test parses those of `ray-omni`.
_NOT_A_CLIENT = re.compile(r"\b(make|ray-omni serve|kubectl) ")


def code_blocks(page, *languages):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.M | re.S)
    return [(language, code) for language, code in blocks if language in languages]


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def as_program(page, port):
    """The page's examples as one Python program, for a server on this port."""
    statements = ["import subprocess"]
    for language, code in code_blocks(page, "python", "sh"):
        code = code.replace(":8000", f":{port}").replace("attach()", f"attach(port={port})")
        if language == "python":
            statements.append(code)
        elif not _NOT_A_CLIENT.search(code):
            code = re.sub(r"(?:\.venv/bin/)?(ray-omni \w+)", rf"\1 --url http://127.0.0.1:{port}", code)
            code = code.replace("curl ", "curl --silent --fail-with-body ")
            statements.append(f"subprocess.run(['bash', '-e', '-o', 'pipefail', '-c', {code!r}], check=True)")
    assert len(statements) > 1
    return "\n".join(statements)


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("page", [page for page in PAGES if page.name in RUNNABLE], ids=lambda page: page.name)
def test_the_examples_run(launcher, page, tmp_path):
    port = launcher.running().url.rpartition(":")[2]
    (tmp_path / "article.md").write_text("# Rivers\n\nThe Nile is **long**.\n")
    (tmp_path / "examples.py").write_text(as_program(page, port))
    environment = {name: value for name, value in launcher.environment.items() if not name.startswith("RAY_AUTH")}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [sys.executable, "examples.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and '"error"' not in done.stdout, done.stdout + done.stderr
    assert all(file.stat().st_size > 1000 for file in tmp_path.iterdir() if file.suffix in (".wav", ".mp3", ".pcm"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_source_path_exists(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        linked = page.parent / target if target else page
        assert linked.exists() and (not anchor or anchor in anchors(linked)), f"{target}#{anchor}"
    for path in re.findall(r"`((?:\w+/)+(?:\w+\.(?:py|yaml|json))?)`", prose(page)):
        is_made_by_a_command = path == "bench/results/"
        assert (ROOT / path).exists() or (ROOT / "ray_omni" / path).exists() or is_made_by_a_command, path


def test_every_command_line_is_understood(monkeypatch):
    monkeypatch.chdir(ROOT)
    text = "".join(code for page in PAGES for _, code in code_blocks(page, "sh"))
    commands = [shlex.split(line, comments=True) for line in re.findall(r"\bray-omni (\w.*)", text)]
    assert len(commands) > 15
    for arguments in commands:
        options = cli.parse(arguments)
        if arguments[0] in ("serve", "plan", "verify"):
            parse_config(local_args(options))


def test_the_sample_config_is_taken(stand_in):
    ((_, sample),) = code_blocks(ROOT / "docs/configuration.md", "yaml")
    (application,) = yaml.safe_load(sample)["applications"]
    assert list(stand_in(application["args"]).pools) == ["thinker_prefill", "thinker", "talker", "vocoder"]
