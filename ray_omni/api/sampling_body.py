"""The fields that say how to sample. Chat and responses take the same ones, and refuse the same ones."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from ray_omni.schemas.body import Body, Items


class SamplingBody(Body):
    unsupported: ClassVar = {
        "n": (1,),
        "best_of": (1,),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "prompt_logprobs": (),
        "logit_bias": (),
        "min_p": (0,),
        "min_tokens": (0,),
        "use_beam_search": (False,),
        "bad_words": (),
        "allowed_token_ids": (),
        "structured_outputs": (),
        "include_stop_str_in_output": (False,),
        "skip_special_tokens": (True,),
        "logprob_token_ids": (),
        "thinking_token_budget": (),
        "repetition_detection": (),
    }

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    max_tokens: int | None = None
    seed: int | None = None
    stop: Annotated[
        Items[str],
        BeforeValidator(
            lambda v: ([v] if v else []) if isinstance(v, str) else v, json_schema_input_type=str | list[str] | None
        ),
    ] = ()
    stop_token_ids: Items[int] = ()
    ignore_eos: bool = False

    def given(self) -> dict[str, Any]:
        return self.model_dump(include=set(SamplingBody.model_fields), exclude_unset=True)


#: What both routes refuse at the top of a body. They report log-probabilities, which a talker or a vocoder cannot.
UNSUPPORTED_IN_REQUESTS = {
    **{name: values for name, values in SamplingBody.unsupported.items() if name not in ("logprobs", "top_logprobs")},
    "functions": (),
    "function_call": ("none", "auto"),
    "web_search_options": (),
    "moderation": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "chat_template": (),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "truncate_prompt_tokens": (),
    "echo": (False,),
    "add_special_tokens": (False,),
    "documents": (),
    "include_reasoning": (True,),
    "media_io_kwargs": (),
}
