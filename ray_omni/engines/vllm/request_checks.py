"""Refuses a request that would crash vLLM, or that vLLM would never schedule."""

from typing import Any

from vllm.multimodal.inputs import MultiModalFeatureSpec

from ray_omni.common.errors import BadRequest, ContextOverflow, HandoffError
from ray_omni.engines.base import Generation, Prefilled
from ray_omni.engines.prompt import Prompt
from ray_omni.engines.vllm import media


class RequestChecks:
    def __init__(self, model_config: Any, scheduler: Any, keeps_hidden_states: bool, takes_media: bool) -> None:
        self._takes_media = takes_media
        self._model = model_config
        self._scheduler = scheduler
        self._keeps_hidden_states = keeps_hidden_states

    def check(self, generation: Generation, token_ids: list[int]) -> None:
        """`token_ids` are the prompt and the answer so far."""
        prompt = generation.prompt
        context = self._model.max_model_len
        if len(token_ids) >= context:
            raise ContextOverflow(f"The request needs more than the {context} tokens of context.", "messages")
        if not prompt.token_ids or min(token_ids) < 0 or max(token_ids) >= self._model.get_vocab_size():
            raise BadRequest("The prompt is empty, or has a token that the model does not know.", "messages")
        if generation.prefilled is None:
            media.check(prompt)
        else:
            self._check_handoff(generation.prefilled, positions=len(prompt.token_ids) - 1)
        if prompt.media:
            self._check_positions(prompt)

    def media_features(self, generation: Generation, salt: int) -> list[MultiModalFeatureSpec]:
        """The media in vLLM's form. Unless a prefill pool has encoded them, each must fit the encoder's budget."""
        if not generation.prompt.media:
            return []
        features = media.features(generation.prompt, salt)
        most = min(self._scheduler.max_num_encoder_input_tokens, self._scheduler.encoder_cache_manager.cache_size)
        if generation.prefilled is None and any(feature.mm_position.get_num_embeds() > most for feature in features):
            raise ContextOverflow(f"One clip, image or video can take at most {most} tokens.", "messages")
        return features

    def _check_handoff(self, prefilled: Prefilled, positions: int) -> None:
        model = self._model
        layers = model.get_total_num_hidden_layers()
        shapes: dict[str, tuple[int, ...]] = {
            "kv": (layers, positions, model.get_total_num_kv_heads(), 2 * model.get_head_size())
        }
        if self._keeps_hidden_states:
            shapes["hidden_states"] = (positions, model.get_hidden_size())
        given_shapes = {name: tensor.shape for name, tensor in prefilled.items()}
        if given_shapes != shapes or any(tensor.dtype != model.dtype for tensor in prefilled.values()):
            raise HandoffError("The prefilled prompt does not fit this request or this model.")

    def _check_positions(self, prompt: Prompt) -> None:
        if not self._takes_media:
            raise BadRequest("This model takes only text.", "messages")
        positions = prompt.positions
        if positions is None:
            return
        if positions.shape != (3, len(prompt.token_ids)):
            raise BadRequest("The prompt's positions do not match its tokens.", "messages")
        if not 0 <= positions.min() <= positions.max() < self._model.hf_text_config.max_position_embeddings:
            raise ContextOverflow("The media last longer than the model's positions reach.", "messages")
