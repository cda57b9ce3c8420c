"""How the command line is read."""

from itertools import permutations

import pytest

from ray_omni import cli
from ray_omni.cli.options import DEFAULT_MODEL, serve_args


def test_options_a_model_and_keys_come_in_any_order():
    parts = [["--port", "9"], ["org/model"], ["dtype=bfloat16"], ["stages.talker.gpus=1"], ["--host=::1"]]
    for order in permutations(parts):
        options = cli.parse(["serve", *(word for part in order for word in part)])
        assert (options.host, options.port) == ("::1", 9)
        assert serve_args(options.words) == {"model": "org/model", "dtype": "bfloat16", "stages.talker.gpus": 1}


def test_a_question_may_follow_or_precede_its_options():
    for argv in (["Why?", "--seed", "1"], ["--seed", "1", "Why?"], ["--seed", "1", "--", "Why?"]):
        options = cli.parse(["chat", "--url", "http://127.0.0.1:9/v1/", *argv])
        assert (options.question, options.seed, options.url) == ("Why?", 1, "http://127.0.0.1:9")
    assert cli.parse(["chat", "--", "-5 or 5?"]).question == "-5 or 5?"


def test_the_model_is_optional_and_may_be_a_folder_with_an_equals_sign(tmp_path):
    assert serve_args(["stages.talker.gpus=1"]) == {"model": DEFAULT_MODEL, "stages.talker.gpus": 1}
    (folder := tmp_path / "step=100").mkdir()
    assert serve_args(["dtype=float32", str(folder)]) == {"model": str(folder), "dtype": "float32"}


@pytest.mark.parametrize(
    ("argv", "message"),
    [(["serve", "a", "b"], "b: expected KEY=VALUE"), (["verify", "dtype=["], "not valid YAML"), (["chat"], "question")],
)
def test_a_mistake_gets_one_line(argv, message):
    with pytest.raises(SystemExit, match=f"^ray-omni: .*{message}"):
        cli.main(argv)
