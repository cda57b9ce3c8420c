"""The plan of a voice whose talker is a `ClauseTalker`."""

from ray_omni.common.errors import BadRequest, quoted
from ray_omni.parts.plans.reading import code_notice
from ray_omni.parts.plans.sampling import stage_seed
from ray_omni.pipeline.protocol.graph import Plan, StreamSpec, Work
from ray_omni.pipeline.protocol.request import Request
from ray_omni.pipeline.settings import Flow
from ray_omni.stages.clause_talker import CLAUSES, ClauseParams, words_delta
from ray_omni.stages.streams import speech_streams
from ray_omni.stages.vocoder import VocoderParams
from ray_omni.text.languages import language_name
from ray_omni.text.scripts import Script

#: What such a voice honours. See `ModelInfo.speech_options`.
CLAUSE_OPTIONS = frozenset({"language", "more", "word_times"})


def plan_clauses(
    request: Request, is_whole: bool, script: Script, flow: Flow, sample_rate: int, frame_samples: int
) -> Plan:
    """`script` is that of the request's voice, which speaks one language."""
    assert request.voice
    if request.language and language_name(request.language) not in (None, own := language_name(script.language)):
        raise BadRequest(f"language: the voice {request.voice} speaks only {str(own).title()}.", "language")

    notice = code_notice(request, script.language)
    seed = stage_seed(request, "talker")
    talker = ClauseParams(request.voice, seed, request.talker.max_tokens, request.return_word_times, notice)
    vocoder = VocoderParams(request.voice, stage_seed(request, "vocoder"))
    # The frames follow from the text and the seed, so they need no journal.
    streams = speech_streams(flow, sample_rate, frame_samples)
    to_event = words_delta if request.return_word_times else None
    streams.append(StreamSpec(CLAUSES, "talker", journaled=True, to_event=to_event))
    speaking = Plan({"talker": Work(talker), "vocoder": Work(vocoder)}, streams)
    return speaking + _plan_left_out(request, is_whole, script, notice)


def _plan_left_out(request: Request, is_whole: bool, script: Script, notice: str | None) -> Plan:
    """The part of a plan that tells the caller which words the voice cannot read.

    A given text that has only such words is refused. A chat model's answer never is, since the caller did not write it.
    """

    def find(text: str) -> list[str]:
        left_out = script.left_out(text, notice)
        if left_out and request.say is not None and not script.reads_any_of(text, notice):
            cause = f"the voice {request.voice} cannot read {quoted(left_out[0])}, and the text has no other words"
            raise BadRequest(f"say: {cause}. Choose a voice for its language.", "say")
        return left_out

    if is_whole:
        return Plan(left_out=find(request.say or ""))
    return Plan(find_left_out=find)
