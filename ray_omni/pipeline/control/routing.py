"""Which pools a request passes through, and which stream goes where."""

from collections.abc import Sequence
from dataclasses import dataclass

from ray_omni.pipeline.protocol import messages as streams
from ray_omni.pipeline.protocol.messages import Prompt
from ray_omni.pipeline.settings import Settings

INGRESS = "ingress"


@dataclass(frozen=True)
class Edge:
    source: str
    stream: str
    target: str


LISTENING = [Edge("listener", streams.TRANSCRIPTS, INGRESS)]


def pool_names(stages: Sequence[str], settings: Settings) -> list[str]:
    """Every pool of a deployment, in pipeline order."""
    names = []
    for stage in stages:
        if stage in ("thinker", "talker") and settings.pool(f"{stage}_prefill"):
            names.append(f"{stage}_prefill")
        names.append(stage)
    return names


def answering(pools: Sequence[str], prompt: Prompt, speak: bool, log_codes: bool) -> list[Edge]:
    """The edges that an answer takes, with their sources in pipeline order."""
    edges = []
    if "thinker_prefill" in pools:
        edges.append(Edge("thinker_prefill", streams.THINKER_KV, "thinker"))
    edges.append(Edge("thinker", streams.ANSWER, INGRESS))
    if not speak:
        return edges
    split = "talker_prefill" in pools
    edges.append(Edge("thinker", streams.SPEECH_TEXT, "talker"))
    if prompt.captured_positions:
        edges.append(Edge("thinker", streams.PROMPT_HIDDEN_STATES, "talker_prefill" if split else "talker"))
    if prompt.captures_answer:
        edges.append(Edge("thinker", streams.ANSWER_HIDDEN_STATES, "talker"))
    if split:
        edges.append(Edge("talker_prefill", streams.TALKER_KV, "talker"))
    edges.append(Edge("talker", streams.CODES, "vocoder"))
    if log_codes:
        edges.append(Edge("talker", streams.CODES, INGRESS))
    return [*edges, Edge("vocoder", streams.AUDIO, INGRESS)]
