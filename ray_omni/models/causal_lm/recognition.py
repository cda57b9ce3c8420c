"""Tells from a checkpoint's small files whether it is a chat model."""

from ray_omni.loading.checkpoint import Checkpoint


def why_not_a_chat_model(checkpoint: Checkpoint, on_vllm: bool) -> str | None:
    """The reason, as a phrase that follows the model's name. It is None for a chat model."""
    # The import is late because it takes seconds, and other models do not need it.
    from transformers.models.auto import modeling_auto

    config = checkpoint.json("config.json")
    model_type = config.get("model_type")
    if model_type not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        if model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
            if not on_vllm:
                return "is a vision-language model, which can answer text only with stages.thinker.engine: vllm"
        elif "auto_map" in config:
            return "needs custom code of its own, which is never run"
        elif model_type:
            return f"is a {model_type} model"
        else:
            return "has no model_type in its config.json"
    if not _has_chat_template(checkpoint):
        return "has no chat template"
    return None


def _has_chat_template(checkpoint: Checkpoint) -> bool:
    if checkpoint.json("tokenizer_config.json", optional=True).get("chat_template"):
        return True
    # A template can be made from Mistral's tekken.json.
    return any(map(checkpoint.find, ("chat_template.jinja", "chat_template.json", "tekken.json")))
