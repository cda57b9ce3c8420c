"""A request, checked and resolved into what each stage is to do."""

import hashlib
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ray_omni.pipeline.control.attempt import Affinity
from ray_omni.pipeline.control.frontend import Frontend
from ray_omni.pipeline.control.journal import Journal
from ray_omni.pipeline.errors import BadRequest, ContextOverflow
from ray_omni.pipeline.protocol.messages import ANSWER, AUDIO, CODES, Job, Prompt
from ray_omni.pipeline.protocol.request import Audio, Image, Message, Part, Request, Sampling, Video
from ray_omni.pipeline.worker.loop import Lease

_NEUTRAL = Sampling(
    temperature=1.0, top_p=1.0, top_k=0, repetition_penalty=1.0, presence_penalty=0.0, frequency_penalty=0.0
)


class Plan:
    def __init__(self, request: Request, request_id: str, frontend: Frontend) -> None:
        self.request = request
        self.request_id = request_id
        self.prompt = Prompt([])
        self._frontend = frontend
        self._said: list[int] | None = None
        self._seed = secrets.randbits(63) if request.seed is None else request.seed
        self._voice = self._find_voice() if request.speak else ""
        self._check_parts()
        parts = [part for message in request.messages for part in message.parts]
        #: The audio that goes to the listener.
        self.clips = [part for part in parts if isinstance(part, Audio) and "listener" in frontend.stages]

    def write_prompt(self, transcripts: Sequence[str]) -> None:
        request, heard = self.request, iter(transcripts)
        messages = request.messages or self._frontend.reading_messages(request.say or "")
        if transcripts:
            messages = [Message(m.role, _with_transcripts(m, heard)) for m in messages]
        self.prompt = self._frontend.prompt(messages, request.speak)
        if request.say is not None:
            self._said = self._frontend.tokenize(request.say)
        self.check_fit({"thinker": Lease("", self._frontend.info.context)})

    def check_fit(self, leases: Mapping[str, Lease]) -> None:
        """Refuse a request that could never finish in these replicas."""
        for pool, grant in leases.items():
            if grant.context is None:
                continue
            thinks = pool.startswith("thinker")
            taken = len(self.prompt.token_ids) if thinks else self.prompt.talker_length
            wanted, param = (self.request.thinker if thinks else self.request.talker).max_tokens, "max_tokens"
            if thinks and self._said is not None:
                wanted, param = len(self._said), "say"
            if taken >= grant.context:
                raise ContextOverflow(
                    f"The prompt takes {taken} tokens in the {pool}, which has room for {grant.context}.", "messages"
                )
            if wanted and not pool.endswith("_prefill") and taken + wanted > grant.context:
                raise ContextOverflow(
                    f"The prompt's {taken} tokens and {wanted} more for {param} exceed the {pool}'s {grant.context}.",
                    param,
                )

    def affinity(self) -> Affinity:
        """A conversation is known by how it opens."""
        digest = hashlib.blake2b(digest_size=8)
        for message in self.request.messages:
            for part in message.parts:
                digest.update(part.encode() if isinstance(part, str) else _fingerprint(part))
            if message.role == "user":
                break
        is_later_turn = any(message.role == "assistant" for message in self.request.messages)
        return Affinity(int.from_bytes(digest.digest(), "little"), is_later_turn)

    def job(self, pool: str, journal: Journal) -> Job:
        """The pool's job, forced along what the journal holds. The attempt fills in the addresses."""
        stage = pool.removesuffix("_prefill")
        own: Sampling = getattr(self.request, stage)
        sampling = own.over(self._frontend.defaults.get(stage, _NEUTRAL)).over(_NEUTRAL)
        if sampling.seed is None:
            # Each stage draws from its own sequence.
            stage_seed = hashlib.blake2b(f"{self._seed}/{stage}".encode(), digest_size=7).digest()
            sampling = replace(sampling, seed=int.from_bytes(stage_seed, "little"))
        job = Job("", self.request_id, "", {}, [], self.prompt, sampling, voice=self._voice)
        if stage == "thinker" and self._said is not None:
            job.sampling = replace(sampling, stop=(), stop_token_ids=(), ignore_eos=True, max_tokens=None)
            job.forced, job.forced_finish = self._said, "stop"
        elif stage == "thinker":
            job.forced = [token for token, _ in journal.streams[ANSWER].read()]
        elif stage == "talker":
            job.prompt = replace(self.prompt, media=[])
            job.forced, job.forced_finish = journal.streams[CODES].read(), journal.streams[CODES].finish
        else:
            job.prompt, job.delivered = Prompt([]), journal.streams[AUDIO].length
        return job

    def _find_voice(self) -> str:
        voices, wanted = self._frontend.info.voices, self.request.voice
        if not voices:
            raise BadRequest("This model cannot speak.", "modalities")
        for voice in voices:
            if wanted is None or voice.casefold() == wanted.casefold():
                return voice
        raise BadRequest(f"Unknown voice {wanted!r}. The voices are {', '.join(voices)}.", "voice")

    def _check_parts(self) -> None:
        for m, message in enumerate(self.request.messages):
            for p, part in enumerate(message.parts):
                kind = type(part).__name__.lower()
                if not isinstance(part, str) and kind not in self._frontend.info.inputs:
                    raise BadRequest(f"This model takes no {kind} input.", f"messages[{m}].content[{p}]")


def _fingerprint(part: Audio | Image | Video) -> bytes:
    array = part.samples if isinstance(part, Audio) else part.frames if isinstance(part, Video) else part.pixels
    return array.flat[:: max(1, array.size // 256)].tobytes()


def _with_transcripts(message: Message, heard: Iterator[str]) -> list[Part]:
    """The message's parts, each clip replaced by its transcript on a line of its own."""
    parts: list[Part] = []
    for index, part in enumerate(message.parts):
        if index and (isinstance(part, Audio) or isinstance(message.parts[index - 1], Audio)):
            parts.append("\n")
        parts.append(next(heard) if isinstance(part, Audio) else part)
    return parts
