"""transformers' `generate` for a Qwen omni checkpoint, one request at a time, with its faults worked around.

It shares no code with the stages, or it could not show their mistakes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar
from unittest import mock

import numpy as np
import torch
import transformers

from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.media.items import Audio, Image, Video
from ray_omni.parts.verification import Choice, Chooser
from ray_omni.pipeline.protocol.events import Reply
from ray_omni.pipeline.protocol.request import Message, Request

Frames = list[list[int]]


@dataclass
class Expected:
    token_ids: list[int]
    codes: Frames
    #: Empty unless the run was forced.
    choices: list[Choice]


def forcing(ids: Sequence[int], part: Chooser, log: list[Choice], frame: int | None = None) -> Any:
    """A logits processor that chooses `ids`, and then lets the model go on."""
    steps = enumerate(ids)

    def force(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        step, chosen = next(steps, (0, None))
        if chosen is None:
            return scores
        position, group = (step, 0) if frame is None else (frame, step + 1)
        log.append(Choice(part, position, chosen, scores[0].to("cpu", copy=True), group))
        forced = torch.full_like(scores, -torch.inf)
        forced[0, chosen] = 0
        return forced

    return transformers.LogitsProcessorList([force])


class QwenReference(ABC):
    model_class: ClassVar[str]
    default_voice: ClassVar[str]
    #: The talker steps that give no frame.
    idle_steps: ClassVar[int]

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self.processor = checkpoint.pretrained(transformers.AutoProcessor)
        self.eos = self.processor.tokenizer.eos_token_id
        self.model = checkpoint.pretrained_model(getattr(transformers, self.model_class), dtype=dtype).to(device).eval()
        self._device = device
        self._dtype = dtype

    def _messages(self, request: Request) -> Sequence[Message]:
        return request.messages

    def inputs(self, messages: Sequence[Message]) -> dict[str, Any]:
        def typed(part: object) -> dict[str, str]:
            return {"type": "text", "text": part} if isinstance(part, str) else {"type": type(part).__name__.lower()}

        conversation = [{"role": m.role, "content": list(map(typed, m.parts))} for m in messages]
        text = self.processor.tokenizer.apply_chat_template(
            conversation, chat_template=self.processor.chat_template, tokenize=False, add_generation_prompt=True
        )
        parts = [part for message in messages for part in message.parts]
        videos = [part for part in parts if isinstance(part, Video)]
        sounds = [(part, part.sound if isinstance(part, Video) else part) for part in parts]
        heard = [(owner, sound) for owner, sound in sounds if isinstance(sound, Audio)]
        options: dict[str, Any] = {"videos": [video.frames for video in videos], "fps": videos[0].fps} if videos else {}
        if with_sound := any(video.sound for video in videos):
            owners = [videos.index(owner) if isinstance(owner, Video) else None for owner, _ in heard]
            options |= {"load_audio_from_video": True, "audio_from_video_indices": owners}
        made = self.processor(
            text=[text],
            audio=[sound.samples for _, sound in heard] or None,
            images=[part.pixels for part in parts if isinstance(part, Image)] or None,
            return_tensors="pt",
            **options,
        ).to(self._device)
        if "input_features" in made:
            made["input_features"] = made["input_features"].to(self._dtype)
        # Qwen3's generate() does not tell its talker, which then misplaces every position after the video.
        return dict(made) | {"use_audio_in_video": with_sound, "talker_use_audio_in_video": with_sound}

    @abstractmethod
    def waveform(self, request: Request, codes: Frames) -> np.ndarray:
        """Decode these codes in one piece."""

    def follow(self, request: Request, reply: Reply) -> list[Choice]:
        return self.answer(request, along=(reply.token_ids, reply.codes)).choices

    @torch.no_grad()
    def answer(
        self,
        request: Request,
        *,
        along: tuple[list[int], Frames] | None = None,
        vocode: bool = False,
        inputs: dict[str, Any] | None = None,
    ) -> Expected:
        """The greedy answer, or a run forced `along` tokens and codes. The request must set each `max_tokens`."""
        thinker = request.thinker
        talker = request.talker
        inputs = inputs or self.inputs(self._messages(request))
        frames = (talker.max_tokens or 0) + self.idle_steps
        options = {
            "thinker_eos_token_id": [*thinker.stop_token_ids, *([] if thinker.ignore_eos else [self.eos])] or None,
            "thinker_repetition_penalty": thinker.repetition_penalty or 1.0,
            # transformers speaks all tokens but the last.
            "thinker_max_new_tokens": (thinker.max_tokens or 0) + request.speak,
            "thinker_do_sample": False,
            "talker_max_new_tokens": frames,
            "talker_do_sample": False,
            "speaker": request.voice or self.default_voice,
        }
        if talker.ignore_eos:
            options["talker_min_new_tokens"] = frames
        if not request.speak:
            options["generation_mode"] = "text"
        choices: list[Choice] = []
        if along:
            options["thinker_logits_processor"] = forcing(along[0], "thinker", choices)
            options["talker_logits_processor"] = forcing([frame[0] for frame in along[1]], "talker", choices)
        with ExitStack() as patches:
            codes = patches.enter_context(self._keeping_codes(vocode)) if request.speak else []
            if along and request.speak:
                patches.enter_context(self._forcing_frames(along[1], choices))
            made = self.model.generate(**inputs, **options)
        tokens = (made[0] if request.speak else made)[0, inputs["input_ids"].shape[1] :]
        return Expected(tokens.tolist()[: thinker.max_tokens], codes, choices)

    @abstractmethod
    def _vocoder_call(self) -> tuple[object, str]:
        """The object and the method to which `generate` hands the codes."""

    def _forcing_frames(self, frames: Frames, log: list[Choice]) -> AbstractContextManager[object]:
        """Force the codes of each frame after its first."""
        return nullcontext()

    @contextmanager
    def _keeping_codes(self, vocode: bool) -> Iterator[Frames]:
        """`generate` returns sound but not the codes behind it."""
        frames: Frames = []
        owner, method = self._vocoder_call()
        decode: Callable[..., torch.Tensor] = getattr(owner, method)

        def keep(codes: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            frames[:] = codes.flatten(0, -2).T.tolist()
            return decode(codes, *args, **kwargs) if vocode else torch.zeros(1)

        with mock.patch.object(owner, method, keep):
            yield frames
