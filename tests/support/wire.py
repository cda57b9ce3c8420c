"""A `Request` sent over HTTP with the official OpenAI client, and what comes back as a `Reply`."""

import base64
import dataclasses
import io
import wave
from contextlib import nullcontext
from functools import cache

import numpy as np
import openai
import PIL.Image

from ray_omni import Audio, Reply


def wav_bytes(audio):
    with io.BytesIO() as buffer:
        with wave.open(buffer, "wb") as file:
            file.setparams((1, 2, audio.sample_rate, 0, "NONE", ""))
            file.writeframes(np.round(audio.samples * 32768).clip(-32768, 32767).astype("<i2").tobytes())
        return buffer.getvalue()


def read_wav(data):
    with wave.open(io.BytesIO(data)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32767), file.getframerate()


def _part(part):
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Audio):
        return {
            "type": "input_audio",
            "input_audio": {"format": "wav", "data": base64.b64encode(wav_bytes(part)).decode()},
        }
    with io.BytesIO() as buffer:
        PIL.Image.fromarray(part.pixels).save(buffer, "png")
        return {
            "type": "image_url",
            "image_url": {"url": "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()},
        }


def chat_body(request):
    stages = [dataclasses.asdict(stage) for stage in (request.thinker, request.talker, request.vocoder)]
    return {
        "messages": [{"role": m.role, "content": list(map(_part, m.parts))} for m in request.messages],
        "modalities": ["text", "audio"] if request.speak else ["text"],
        "sampling_params_list": [
            {key: value for key, value in stage.items() if value not in (None, ())} for stage in stages
        ],
        "return_token_ids": True,
        "return_codes": True,
        **({"audio": {"format": "wav", "voice": request.voice or "alloy"}} if request.speak else {}),
        **({} if request.seed is None else {"seed": request.seed}),
    }


def join(pieces, finish_reason):
    """`pieces` are (text, token ids, codes, base64 WAV)."""
    sounds = [read_wav(base64.b64decode(piece[3])) for piece in pieces if piece[3]]
    samples = np.concatenate([sound for sound, _ in sounds] or [[]])
    tokens = [token for piece in pieces for token in piece[1] or ()]
    codes = [frame for piece in pieces for frame in piece[2] or ()]
    audio = Audio(samples, sounds[0][1]) if len(samples) else None
    return Reply("", "".join(p[0] or "" for p in pieces), tokens, audio, codes, [], finish_reason, 0, len(tokens), {})


@cache
def _sdk(url):
    """One for each server, since making it takes longer than a short request."""
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, default_headers={"Connection": "close"})


def ask(url, request, *, stream=True, on_chunk=lambda chunk: None):
    body, client = chat_body(request), _sdk(url)
    answer = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=body.pop("messages"),
        stream=stream,
        extra_body=body,
        extra_headers={"X-Request-Id": request.request_id} if request.request_id else None,
    )
    with answer if stream else nullcontext():
        pieces, finishes = [], []
        for chunk in answer if stream else [answer]:
            on_chunk(chunk)
            for choice in chunk.to_dict()["choices"]:
                said = choice["delta" if stream else "message"]
                sound = (said.get("audio") or {}).get("data")
                pieces.append((said.get("content"), choice.get("token_ids"), choice.get("codes"), sound))
                finishes += filter(None, [choice.get("finish_reason")])
    (finish_reason,) = finishes
    return join(pieces, finish_reason)
