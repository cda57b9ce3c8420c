"""Revisions and failed downloads, against a hub of our own on loopback."""

import errno
import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, file_download

from ray_omni.common.errors import ConfigError
from ray_omni.config import parse_config
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.models.registry import open_family, pin_revisions
from tests.support.hearing import CPU_DEFAULT
from tests.support.rig import CPU

NAME, FIRST, SECOND = "tiny/qwen3", "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        hub.asked.append(self.path)
        revision, _, filename = self.path.partition("/resolve/")[2].partition("/")
        commit = hub.refs.get(revision, revision)
        file = hub.commits[commit] / filename if commit in hub.commits else None
        found = (
            (200, None)
            if file and file.is_file()
            else (404, "RevisionNotFound" if commit and not file else "EntryNotFound")
        )
        status, code = hub.fault or found
        body = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": file and not hub.fault and commit}
        for name, value in (
            headers | {"ETag": hashlib.sha256(body).hexdigest(), "Content-Length": str(len(body))}
        ).items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(qwen3, tmp_path, monkeypatch):
    second = shutil.copytree(qwen3, tmp_path / "second")
    (second / "generation_config.json").write_text('{"temperature": 0.123}')
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commits, server.refs = {FIRST: qwen3, SECOND: second}, {"main": FIRST, "next": SECOND}
        server.asked, server.fault = [], None
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def start(config):
    family = open_family(config)
    family.frontend()
    for pool in family.pools:
        family.build_stage(pool, CPU)
    return family.thinker.generation.sampling.temperature


def test_a_replica_that_starts_later_gets_the_same_commit_and_needs_no_hub(hub):
    config = pin_revisions(parse_config({"model": NAME}))
    assert config.revisions == {NAME: FIRST}
    hub.refs["main"] = SECOND
    assert start(config) != 0.123
    hub.fault = (503, None)
    assert start(config) != 0.123


def test_a_checkpoints_files_come_from_one_commit_and_the_hub_is_asked_once(hub):
    Checkpoint(NAME).json("generation_config.json")
    checkpoint = Checkpoint(NAME)
    checkpoint.json("config.json")
    hub.refs["main"] = SECOND
    hub.asked.clear()
    assert checkpoint.json("generation_config.json").get("temperature") != 0.123
    assert checkpoint.commit() == {NAME: FIRST} and not hub.asked


def test_pinning_keeps_the_revision_of_the_turn_model(hub):
    config = pin_revisions(parse_config({"model": NAME, "turn_model": "my/turns", "revisions": {"my/turns": "v2"}}))
    assert config.revisions == {NAME: FIRST, "my/turns": "v2"}


def test_a_revision_is_honoured(hub):
    config = pin_revisions(parse_config({"model": NAME, "revision": "next"}))
    assert config.revisions == {NAME: SECOND} and open_family(config).thinker.generation.sampling.temperature == 0.123
    with pytest.raises(ConfigError, match=r"^revision: .* has no revision nowhere"):
        pin_revisions(parse_config({"model": NAME, "revision": "nowhere"}))


def test_an_outage_is_not_taken_for_a_missing_file(hub):
    checkpoint = Checkpoint(NAME, SECOND)
    assert checkpoint.json("absent.json", optional=True) == {}
    hub.fault = (503, None)
    assert checkpoint.json("absent.json", optional=True) == {}
    with pytest.raises(ConfigError, match=r"generation_config\.json .* the hub did not give it"):
        checkpoint.json("generation_config.json", optional=True)


def test_a_mirrors_bare_404_is_a_missing_file(hub):
    hub.fault = (404, None)
    assert Checkpoint(NAME).json("generation_config.json", optional=True) == {}


def test_a_gated_model_says_what_to_do(hub):
    hub.fault = (403, "GatedRepo")
    with pytest.raises(ConfigError, match=r"gated, so config\.json .* HF_TOKEN"):
        open_family(parse_config({"model": NAME}))


def test_a_full_disk_says_what_to_do(hub, monkeypatch):
    def write(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(file_download, "http_get", write)
    with pytest.raises(ConfigError, match=r"no room for config\.json .* HF_HOME"):
        open_family(parse_config({"model": NAME}))


@pytest.mark.parametrize("pattern", ["config.json", "model-00001*"])
def test_a_file_that_is_cut_short_is_named(qwen3, tmp_path, pattern):
    (file,) = shutil.copytree(qwen3, tmp_path, dirs_exist_ok=True).glob(pattern)
    file.write_bytes(file.read_bytes()[:-50])
    with pytest.raises(ConfigError, match=f"{file.name} is cut short or damaged. Delete {file}"):
        open_family(parse_config({"model": str(tmp_path)})).download()


@pytest.mark.slow
def test_each_part_of_a_cascade_is_pinned():
    revisions = pin_revisions(parse_config({"model": CPU_DEFAULT})).revisions
    assert {name: len(commit) for name, commit in revisions.items()} == dict.fromkeys(
        [CPU_DEFAULT, "openai/whisper-base", "rhasspy/piper-voices"], 40
    )
