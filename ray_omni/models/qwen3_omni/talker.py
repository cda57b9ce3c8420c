"""Qwen3-Omni's talker: what it reads, and the first code of each frame."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe import Qwen3OmniMoeTalkerForConditionalGeneration

from ray_omni.engines.prompt import Prompt
from ray_omni.engines.torch.decoder import Decoder, FusedDecoder
from ray_omni.engines.torch.graphs import Graphs
from ray_omni.engines.torch.linear import masked_head, projection
from ray_omni.engines.torch.transfer import upload
from ray_omni.kernels import Kernels
from ray_omni.kernels.operands import Linear
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.models.shared.qwen3_codec.code_predictor import CONTROL_CODES, CodePredictor
from ray_omni.parts.replica import Replica
from ray_omni.pipeline.protocol.request import Sampling
from ray_omni.stages.talker import TalkerParams

#: After the user's turns: three tokens that open the assistant's, four pads, bos, and the text's first token.
OPENING_LENGTH = 9


def user_positions(tokens: Sequence[int], config: Any) -> list[int]:
    """The talker's prompt is the user's turns alone."""
    kept = []
    in_user_turn = False
    start = config.im_start_token_id
    user = config.user_token_id
    for position, token in enumerate(tokens):
        if token == start:
            in_user_turn = list(tokens[position + 1 : position + 2]) == [user]
        if in_user_turn:
            kept.append(position)
    return kept


def _packed_mlp(kernels: Kernels, mlp: Any) -> list[Linear]:
    return [projection(kernels, mlp.linear_fc1), projection(kernels, mlp.linear_fc2)]


class Qwen3Talker:
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: Any,
        text_embeddings: torch.Tensor,
        frame_seconds: float,
        replica: Replica,
        graphs: Graphs,
    ) -> None:
        own = config.talker_config
        kernels = replica.kernels
        model = replica.load(checkpoint, lambda: Qwen3OmniMoeTalkerForConditionalGeneration(own), "talker.")
        self.decoder: Decoder = FusedDecoder(kernels, model.model, mrope=True)
        self.predictor = CodePredictor(model.code_predictor, model.model.codec_embedding.weight, graphs)
        self.context = own.text_config.max_position_embeddings
        self.frame_seconds = frame_seconds
        self.opening_frame = self.predictor.lone_code(own.codec_bos_id)
        self.end_token = config.tts_eos_token_id
        self.pad_token = config.tts_pad_token_id
        self.stop_codes = [own.codec_eos_token_id]
        self.prompt_codes: list[int] = []
        self._config = config
        self._text_embeddings = text_embeddings
        self._kernels = kernels
        self._from_text = _packed_mlp(kernels, model.text_projection)
        self._from_hidden = _packed_mlp(kernels, model.hidden_projection)
        codes = torch.arange(own.text_config.vocab_size)
        allowed = (codes < len(codes) - CONTROL_CODES) | (codes == own.codec_eos_token_id)
        self.head = masked_head(kernels, model.codec_head, allowed)

    def prompt_layout(self, prompt: Prompt) -> tuple[list[int], torch.Tensor | None]:
        kept = user_positions(prompt.token_ids, self._config)
        if prompt.positions is None or not kept:
            return kept, None
        # Close the gaps that the other turns leave. A turn begins and ends with text.
        positions = prompt.positions[:, kept]
        follows_gap = torch.tensor(kept).diff(prepend=torch.tensor([-1])) > 1
        gaps = (positions[0].diff(prepend=torch.tensor([-1.0])) - 1) * follows_gap
        return kept, positions - gaps.cumsum(0)

    def prompt_inputs(self, params: TalkerParams, hidden_states: torch.Tensor | None) -> torch.Tensor:
        config = self._config
        own = self._config.talker_config
        tokens = params.prompt.token_ids
        kept = user_positions(tokens, config)
        # This is where the last turn, which is the assistant's, begins.
        assistant = len(tokens) - 1 - tokens[::-1].index(config.im_start_token_id)
        text = [tokens[position] for position in kept] + tokens[assistant : assistant + 3]
        text += [config.tts_pad_token_id] * 4 + [config.tts_bos_token_id]
        embedded = self._kernels.embed(self._text_embeddings, upload(text, self._kernels.device))
        x = self._resize(embedded, self._from_text)
        if hidden_states is not None:
            place = {position: index for index, position in enumerate(kept)}
            places = upload([place[position] for position in params.prompt.captured_positions], x.device)
            x[places] = self._resize(hidden_states, self._from_hidden)
        speaker = {name.lower(): code for name, code in own.speaker_id.items()}[params.voice.lower()]
        codes = [own.codec_nothink_id, own.codec_think_bos_id, own.codec_think_eos_id, speaker, own.codec_pad_id]
        frames = [self.predictor.lone_code(code) for code in codes]
        x[-len(frames) :] += self.predictor.embed(upload(frames, x.device))
        return x

    def speech_inputs(
        self, frames: torch.Tensor, tokens: torch.Tensor, hidden_states: torch.Tensor | None
    ) -> torch.Tensor:
        text = self._kernels.embed(self._text_embeddings, tokens)
        return self._resize(text, self._from_text, add_to=self.predictor.embed(frames))

    def complete_frames(
        self, hidden: torch.Tensor, first: torch.Tensor, samplings: Sequence[Sampling], positions: Sequence[int]
    ) -> torch.Tensor:
        return self.predictor(hidden, first, samplings, positions)

    def _resize(self, x: torch.Tensor, layers: Sequence[Linear], add_to: torch.Tensor | None = None) -> torch.Tensor:
        """Project from the thinker's width to the talker's, through one of the two MLPs."""
        hidden = self._kernels.linear(x, layers[0], silu=True)
        return self._kernels.linear(hidden, layers[1], add_to)
