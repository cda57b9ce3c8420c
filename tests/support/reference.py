"""What transformers generates for a Qwen omni checkpoint, at batch 1 in float32."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from unittest import mock

import numpy as np
import torch
import transformers

from ray_omni import Audio, Image, Video


@dataclass
class Expected:
    token_ids: list[int]
    codes: list[list[int]]
    #: Whether the answer ended on a stop token, which is then the last of `token_ids`.
    stopped: bool
    #: For each choice that a forced run made, how far its score was below the best.
    shortfalls: list[float] = field(default_factory=list)


class _Forcing:
    """A logits processor that follows given choices, and notes how much worse than the best each one was."""

    def __init__(self, choices, shortfalls, rescore=None):
        self._choices, self._shortfalls, self._rescore = list(choices), shortfalls, rescore
        self._step = 0

    def __call__(self, input_ids, scores):
        step, self._step = self._step, self._step + 1
        if step >= len(self._choices):
            return scores
        scores = self._rescore(scores, step) if self._rescore else scores
        self._shortfalls.append(float(scores.max() - scores[0, self._choices[step]]))
        return torch.full_like(scores, -torch.inf).index_fill_(1, torch.tensor([self._choices[step]]), 0)


def _keep_mask(module, args, kwargs):
    """generate() drops a mask of all ones, and Qwen2.5's talker then skips its opening codes and its positions."""
    if kwargs.get("attention_mask") is None:
        x = kwargs["input_ids"] if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"]
        past = kwargs["cache"].get_seq_length() if kwargs.get("cache") is not None else 0
        kwargs["attention_mask"] = torch.ones(1, past + x.shape[1], dtype=torch.long)
    return args, kwargs


class Reference:
    def __init__(self, folder):
        self.is_qwen3 = transformers.AutoConfig.from_pretrained(folder).model_type == "qwen3_omni_moe"
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.eos = self.processor.tokenizer.eos_token_id
        if self.is_qwen3:
            self.model = transformers.Qwen3OmniMoeForConditionalGeneration.from_pretrained(folder).eval()
            # The talker's positions need this for a prompt with both sound and pictures.
            self.model.talker.config.audio_config = self.model.config.thinker_config.audio_config
        else:
            self.model = transformers.Qwen2_5OmniForConditionalGeneration.from_pretrained(folder).eval()
            self.model.talker.register_forward_pre_hook(_keep_mask, with_kwargs=True)
        self.default_voice = "Ethan" if self.is_qwen3 else "Chelsie"

    def inputs(self, messages):
        def typed(part):
            return {"type": "text", "text": part} if isinstance(part, str) else {"type": type(part).__name__.lower()}

        conversation = [{"role": m.role, "content": list(map(typed, m.parts))} for m in messages]
        text = self.processor.tokenizer.apply_chat_template(conversation, tokenize=False, add_generation_prompt=True)
        parts = [part for message in messages for part in message.parts]
        videos = [part for part in parts if isinstance(part, Video)]
        heard = [part for part in parts if isinstance(part, Audio) or (isinstance(part, Video) and part.sound)]
        options = {}
        if videos:
            options = {"videos": [video.frames for video in videos], "fps": videos[0].fps}
        if with_sound := any(video.sound for video in videos):
            owners = [videos.index(part) if isinstance(part, Video) else None for part in heard]
            options |= {"load_audio_from_video": True, "audio_from_video_indices": owners}
        made = self.processor(
            text=[text],
            audio=[(part.sound if isinstance(part, Video) else part).samples for part in heard] or None,
            images=[part.pixels for part in parts if isinstance(part, Image)] or None,
            return_tensors="pt",
            **options,
        )
        inputs = dict(made) | {"use_audio_in_video": with_sound}
        # Qwen3's generate() does not tell its talker, which then misplaces every position after the video.
        inputs["talker_use_audio_in_video"] = with_sound
        for name in ("pixel_values", "pixel_values_videos"):
            if name in inputs and not self.is_qwen3:  # Qwen2.5's talker rejects the plain name.
                inputs[f"thinker_{name}"] = inputs.pop(name)
        return inputs

    @torch.no_grad()
    def answer(self, request, *, along=None, rescore=None, vocode=False, inputs=None):
        """The greedy answer, or with `along` (tokens, codes) a run forced along those choices.

        transformers speaks all tokens but the last, so it is asked for one more than `max_tokens`.
        `rescore(part, scores, position)` turns scores into what a sampled run maximises.
        """
        thinker, talker, shortfalls = request.thinker, request.talker, []
        inputs = inputs or self.inputs(request.messages)
        stops = [*thinker.stop_token_ids, *([] if thinker.ignore_eos else [self.eos])]
        options = {
            "thinker_eos_token_id": stops or None,
            "thinker_repetition_penalty": thinker.repetition_penalty or 1.0,
        }
        if talker.ignore_eos:
            options["talker_min_new_tokens"] = talker.max_tokens + self.is_qwen3
        codes = [torch.empty(1, 0)]

        def keep_codes(given, *args, **kwargs):
            codes.append(given)
            return real_vocoder(given, *args, **kwargs) if vocode else torch.zeros(1)

        owner, method = (self.model.code2wav, "chunked_decode") if self.is_qwen3 else (self.model.token2wav, "forward")
        real_vocoder = getattr(owner, method)
        with ExitStack() as patches:
            patches.enter_context(mock.patch.object(owner, method, keep_codes))
            if along:
                options |= self._force(*along, shortfalls, rescore, patches)
            if not request.speak:
                options["generation_mode"] = "text"
            made = self.model.generate(
                **inputs,
                **options,
                speaker=request.voice or self.default_voice,
                thinker_max_new_tokens=thinker.max_tokens + request.speak,
                # Qwen3's last step only opens a frame.
                talker_max_new_tokens=(talker.max_tokens or 0) + self.is_qwen3,
                talker_do_sample=False,
            )
        tokens = (made[0] if request.speak else made)[0, inputs["input_ids"].shape[1] :].tolist()[: thinker.max_tokens]
        frames = codes[-1][0].T if codes[-1].ndim == 3 else codes[-1].T
        return Expected(tokens, frames.tolist(), tokens[-1] in stops, shortfalls)

    @torch.no_grad()
    def waveform(self, codes, voice=None, noise=None) -> np.ndarray:
        """A one-piece decode. Qwen2.5 needs the `noise` (mel frames, bins) to start from."""
        codes = torch.tensor(codes).T
        if self.is_qwen3:
            return self.model.code2wav(codes[None]).flatten().numpy()
        speaker = self.model.speaker_map[voice or self.default_voice]
        with mock.patch.object(torch, "randn", return_value=noise[None]):
            return self.model.token2wav(codes, speaker["cond"], speaker["ref_mel"]).flatten().numpy()

    def _force(self, tokens, frames, shortfalls, rescore, patches):
        def forcing(choices, part, position=None):
            def noisy(scores, step):
                return rescore(part, scores, step if position is None else (position, step + 1))

            return transformers.LogitsProcessorList([_Forcing(choices, shortfalls, rescore and noisy)])

        if self.is_qwen3:
            predictor, numbered = self.model.talker.code_predictor, enumerate(frames)
            generate = predictor.generate

            def forced_generate(**kwargs):
                position, frame = next(numbered, (0, []))
                return generate(**kwargs, logits_processor=forcing(frame[1:], "predictor", position))

            patches.enter_context(mock.patch.object(predictor, "generate", forced_generate))
        return {
            "thinker_logits_processor": forcing(tokens, "thinker"),
            "talker_logits_processor": forcing([frame[0] for frame in frames], "talker"),
        }


@cache
def reference_for(folder) -> Reference:
    return Reference(folder)
