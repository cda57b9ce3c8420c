"""What a cascade's thinker takes from a checkpoint's files: its template, how it generates, and never its code."""

import json
import shutil
from contextlib import closing
from importlib.resources import files

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ray_omni import Message, Request, Sampling
from ray_omni.common.errors import ConfigError
from ray_omni.engines.prompt import Prompt
from ray_omni.pipeline.protocol.messages import Chunk, Job
from ray_omni.stages.streams import ANSWER
from tests.support.chat_models import GROUPED, write_chat_model
from tests.support.rig import CPU, family_of

TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
QUESTION = [Message("user", "Rain?")]
COUNT = 10


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A Llama whose tokens are bytes, with no end token and no generation_config.json."""
    folder = tmp_path_factory.mktemp("chat")
    write_chat_model(folder, "llama", GROUPED | {"vocab_size": 256, "eos_token_id": None})
    (folder / "generation_config.json").unlink()
    backend = Tokenizer(
        models.BPE({piece: n for n, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    transformers.TokenizersBackend(tokenizer_object=backend, chat_template=TEMPLATE).save_pretrained(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def update(path, **keys):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))


def written_prompt(folder, messages):
    chat = family_of(folder).thinker.chat
    return chat.tokenizer.decode(chat.prompt(messages))


@torch.inference_mode()
def answer(folder, seed=0, overrides=None, **sampling):
    """The thinker's tokens, with no listener and no voice."""
    family = family_of(folder, stages={"thinker": {"generation_config": overrides or {}, "kv_cache_tokens": 64}})
    request = Request(QUESTION, seed=seed, thinker=Sampling(max_tokens=COUNT, **sampling))
    plan = family.thinker.plan_prompt(request, Prompt(family.thinker.chat.prompt(QUESTION)))
    with closing(family.build_stage("thinker", CPU)) as stage:
        stage.add(Job("a", "a", "ingress", plan.work["thinker"].params, {ANSWER: ["ingress"]}))
        messages = []
        while stage.tasks:
            messages += stage.step()["ingress"]
    return [item[0] for message in messages if isinstance(message, Chunk) for item in message.items]


def by_transformers(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Rain?"}], return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens = model.generate(**prompt, max_new_tokens=COUNT, tokenizer=tokenizer)
    return tokens[0, prompt["input_ids"].shape[1] :].tolist()


def test_do_sample_false_is_greedy_unless_the_request_gives_a_temperature(folder):
    update(folder / "generation_config.json", do_sample=False)
    greedy = by_transformers(folder)
    assert answer(folder, seed=1) == answer(folder, seed=2) == greedy
    assert answer(folder, temperature=2) != greedy


def test_without_a_generation_config_the_end_tokens_are_those_of_the_model_config(folder):
    endless = by_transformers(folder)
    update(folder / "config.json", eos_token_id=[endless[3]])
    assert answer(folder, temperature=0) == by_transformers(folder) == endless[: endless.index(endless[3]) + 1]


@pytest.mark.parametrize("key", ["suppress_tokens", "stop_strings"])
def test_suppressed_tokens_and_stop_strings_act_as_in_transformers(folder, key):
    plain = by_transformers(folder)
    letters = [
        text for text in map(family_of(folder).thinker.chat.decode, ([token] for token in plain[:-1])) if text.isascii()
    ]
    values = {"suppress_tokens": [plain[1], 10**6], "stop_strings": letters[-1]}
    update(folder / "generation_config.json", do_sample=False, **{key: values[key]})
    assert answer(folder) == by_transformers(folder) != plain


@pytest.mark.parametrize(("key", "value"), [("min_p", 0.1), ("num_beams", 4), ("no_repeat_ngram_size", 3)])
def test_another_key_that_changes_the_answer_is_refused_until_it_is_overridden(folder, key, value):
    plain = by_transformers(folder)
    update(folder / "generation_config.json", typical_p=1.0, **{key: value})
    with pytest.raises(ConfigError, match=f"stages.thinker.generation_config.{key} to null"):
        family_of(folder).check_files()
    assert answer(folder, overrides={key: None, "do_sample": False}) == plain


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("temprature", 0.5),
        ("top_p", 2),
        ("min_p", 0.1),
        ("do_sample", "no"),
        ("eos_token_id", "</s>"),
        ("stop_strings", [""]),
        ("suppress_tokens", [-1]),
    ],
)
def test_an_override_that_would_not_be_applied_is_refused_by_name(folder, key, value):
    family = family_of(folder, stages={"thinker": {"generation_config": {key: value}}})
    with pytest.raises(ConfigError, match=f"^stages.thinker.generation_config.{key}: "):
        family.check_files()


def test_a_null_turns_a_filter_off(folder):
    update(folder / "generation_config.json", do_sample=True, temperature=None, top_k=1)
    assert answer(folder, overrides={"top_k": None}) == answer(folder, temperature=1, top_k=0) != answer(folder)


@pytest.mark.parametrize(
    "content", ["{{ m.content }}", "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}"]
)
def test_a_template_may_be_in_a_processors_file(folder, content):
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(ConfigError, match="has no chat template"):
        written_prompt(folder, QUESTION)
    update(folder / "chat_template.json", chat_template=TEMPLATE.replace("{{ m.content }}", content))
    assert written_prompt(folder, QUESTION) == "[user]Rain?[assistant]"


def write_mistral_folder(folder):
    """Write a config and a tekken.json, and no other file of a tokenizer."""
    pytest.importorskip("mistral_common", reason="It comes with vLLM.")
    tekken = json.loads((files("mistral_common") / "data/tekken_240718.json").read_text())
    tekken["vocab"] = tekken["vocab"][:2000]  # All of it takes seconds to convert.
    tekken["config"] |= {"num_vocab_tokens": 2000, "default_vocab_size": 3000}
    (folder / "tekken.json").write_text(json.dumps(tekken))
    transformers.MistralConfig().save_pretrained(folder)


def test_without_mistral_common_a_mistral_folder_needs_a_template_of_its_own(tmp_path, monkeypatch):
    write_mistral_folder(tmp_path)
    monkeypatch.setattr("transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: False)
    with pytest.raises(ConfigError, match="pip install mistral-common"):
        written_prompt(tmp_path, QUESTION)
    update(tmp_path / "chat_template.json", chat_template=TEMPLATE)
    assert written_prompt(tmp_path, QUESTION) == "[user]Rain?[assistant]"


@pytest.mark.parametrize("beside", ["nothing", "tokenizer.json", "tokenizer.json and a template"])
def test_a_mistral_folder_gives_the_prompt_of_mistral_common(tmp_path, beside):
    write_mistral_folder(tmp_path)
    turns = [("user", "Is my iPhone wet?"), ("assistant", "No."), ("user", "Good.")]
    makers = transformers.MistralCommonBackend.from_pretrained(tmp_path)
    expected = makers.apply_chat_template([{"role": role, "content": text} for role, text in turns])["input_ids"]
    if beside != "nothing":
        family_of(tmp_path).thinker.chat.tokenizer.save_pretrained(tmp_path)
    if beside == "tokenizer.json":
        (tmp_path / "chat_template.jinja").unlink()
    assert family_of(tmp_path).thinker.chat.prompt([Message(*turn) for turn in turns]) == expected


@pytest.mark.parametrize("custom", ["config", "model"])
def test_custom_code_is_refused_in_one_line_with_no_question(folder, monkeypatch, custom):
    questions = []
    monkeypatch.setattr("builtins.input", lambda question: questions.append(question) or "n")
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model", "AutoModelForCausalLM": "own.Model"}
    # transformers knows the second type's config, and has no model for it.
    update(folder / "config.json", auto_map=classes, model_type={"config": "own", "model": "encoder-decoder"}[custom])
    update(folder / "config.json", encoder={"model_type": "bert"}, decoder={"model_type": "bert"})
    with pytest.raises(ConfigError, match=r"^model: [^\n]* needs custom code[^\n]*$"):
        family_of(folder)
    assert not questions


def test_custom_code_is_not_needed_for_a_type_that_transformers_has_built_in(folder):
    """Phi-3.5 and Phi-4-mini are published so."""
    expected = by_transformers(folder)
    (folder / "own.py").write_text("raise RuntimeError('The custom code ran.')")
    update(folder / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    assert answer(folder, temperature=0) == expected


def test_a_tokenizer_with_custom_code_is_refused_with_no_question(folder, monkeypatch):
    questions = []
    monkeypatch.setattr("builtins.input", lambda question: questions.append(question) or "n")
    update(folder / "config.json", model_type="hrm_text")  # transformers has no tokenizer of its own for this type.
    update(folder / "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})
    with pytest.raises(ConfigError, match="needs custom code"):
        written_prompt(folder, QUESTION)
    assert not questions


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["Ann", None, "Bob", None], "[user]Ann: a[assistant]b[user]Bob: c[assistant]d"),
        ([None, "Max", None, "Max"], "[system]Your name is Max.[user]a[assistant]b[user]c[assistant]d"),
        ([None, "Max", None, "Eve"], "[user]a[assistant]Max: b[user]c[assistant]Eve: d"),
    ],
)
def test_names_are_put_into_words_for_a_template_that_has_no_place_for_them(folder, names, expected):
    turns = zip(["user", "assistant"] * 2, "abcd", names, strict=True)
    assert (
        written_prompt(folder, [Message(role, text, name=name) for role, text, name in turns])
        == expected + "[assistant]"
    )


def test_a_template_that_writes_names_is_left_to_do_so(folder):
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("{{ m.role }}", "{{ m.name or m.role }}"))
    messages = [Message("user", "a", name="Ann"), Message("assistant", "b", name="Max"), Message("user", "c")]
    assert written_prompt(folder, messages) == "[Ann]a[Max]b[user]c[assistant]"
