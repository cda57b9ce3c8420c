"""The body of a request to /v1/responses, and how it becomes a `Request`."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator

from ray_omni.api.answer_options import (
    TEXT_FORMAT,
    Effort,
    ResponseFormat,
    TopLogprobs,
    Verbosity,
    effort_variables,
    with_verbosity,
)
from ray_omni.api.loader import Loader, load_messages
from ray_omni.api.sampling_body import UNSUPPORTED_IN_REQUESTS, SamplingBody
from ray_omni.common.blame import renaming
from ray_omni.common.errors import BadRequest
from ray_omni.pipeline.protocol.request import Message, Request, Sampling
from ray_omni.schemas.body import Body, Items
from ray_omni.schemas.messages import ChatMessage, ContentPart, EarlierCall, Source
from ray_omni.schemas.tools import Function, WireChoice, tool_fields

#: What this route calls the fields of a `Request`.
WIRE_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "schema": "text.format"}


class _InputPart(Body):
    unsupported: ClassVar = {"file_id": ()}

    type: Literal["input_text", "output_text", "reasoning_text", "refusal", "input_image", "input_audio"]
    text: str = ""
    refusal: str = ""
    image_url: str = ""
    input_audio: Source | None = None

    def as_chat(self) -> ContentPart:
        if self.type == "input_image":
            return ContentPart(type="image_url", image_url=Source(data=self.image_url))
        if self.type == "input_audio":
            return ContentPart(type="input_audio", input_audio=self.input_audio or Source(data=""))
        return ContentPart(type="text", text=self.text or self.refusal)


_Parts = Annotated[
    Items[_InputPart],
    BeforeValidator(
        lambda v: [{"type": "input_text", "text": v}] if isinstance(v, str) else v,
        json_schema_input_type=str | list[_InputPart],
    ),
]


class _InputItem(Body):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: _Parts = ()
    output: _Parts = ()
    call_id: str | None = None
    name: str | None = None
    arguments: str = "{}"

    def check(self, where: str) -> None:
        needs = {"message": ["role"], "function_call": ["call_id", "name"], "function_call_output": ["call_id"]}
        for name in needs.get(self.type, ()):
            if getattr(self, name) is None:
                raise BadRequest(f"{where}: an item of type {self.type} needs {name}.", f"{where}.{name}")


class _Text(Body):
    format: ResponseFormat = TEXT_FORMAT
    verbosity: Verbosity = "medium"


class _Reasoning(Body):
    unsupported: ClassVar = {"context": ("auto",), "mode": ("standard",), "experimental": ()}

    effort: Effort | None = None


class _CacheOptions(Body):
    unsupported: ClassVar = {"prewarm": (False,)}


class ResponsesBody(SamplingBody):
    unsupported: ClassVar = {
        **UNSUPPORTED_IN_REQUESTS,
        # Nothing is stored, so nothing can be referred to.
        "previous_response_id": (),
        "conversation": (),
        "prompt": (),
        "background": (False,),
        "context_management": (),
        "image": (),
        "truncation": ("disabled",),
        "previous_input_messages": (),
        # These are chat's fields. This route has other names for them, or gives no speech.
        "messages": (),
        "max_tokens": (),
        "max_completion_tokens": (),
        "response_format": (),
        "reasoning_effort": (),
        "verbosity": (),
        "logprobs": (False,),
        "modalities": (["text"],),
        "audio": (),
        "sampling_params_list": (),
        "mm_processor_kwargs": (),
    }

    model: str | None = None
    input: Annotated[
        Items[_InputItem],
        BeforeValidator(
            lambda v: [{"role": "user", "content": v}] if isinstance(v, str) else v,
            json_schema_input_type=str | list[_InputItem],
        ),
    ]
    instructions: str | None = None
    tools: Items[Function] = ()
    tool_choice: WireChoice = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    chat_template_kwargs: dict[str, Any] | None = None
    max_output_tokens: int | None = None
    top_logprobs: TopLogprobs = 0
    include: Items[str] = ()
    metadata: dict[str, str] | None = None
    prompt_cache_options: _CacheOptions | None = None
    timeout_s: float | None = None
    stream: bool = False

    async def to_request(self, loader: Loader, request_id: str) -> Request:
        tools = tool_fields(self.tools, self.tool_choice, self.parallel_tool_calls)
        system = [Message("system", self.instructions)] if self.instructions else []
        messages = system + await load_messages(dict(self._messages()), loader)
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        # The seed is the whole request's, as in chat.
        sampling: dict[str, Any] = self.given() | {"max_tokens": self.max_output_tokens, "seed": None}
        with renaming(WIRE_NAMES):
            return Request(
                with_verbosity(messages, self.text.verbosity),
                seed=self.seed,
                thinker=Sampling(**sampling),
                timeout_s=self.timeout_s,
                request_id=request_id,
                **tools,
                schema=self.text.format.answer_schema(),
                chat_template_kwargs=effort_variables(self.reasoning.effort) | (self.chat_template_kwargs or {}),
                logprobs=self.top_logprobs if wants_logprobs else None,
            )

    def _messages(self) -> Iterator[tuple[str, ChatMessage]]:
        """An answer's reasoning, words and calls are separate items here, and one message to a chat template."""
        answer: ChatMessage | None = None
        for index, item in enumerate(self.input):
            where = f"input[{index}]"
            item.check(where)
            parts = tuple(part.as_chat() for part in item.content or item.output)
            if item.type == "function_call_output" or (item.type == "message" and item.role != "assistant"):
                role = "tool" if item.type == "function_call_output" else item.role
                answer = None
                turn = ChatMessage.model_construct(role=role, content=parts, tool_call_id=item.call_id, name=item.name)
                yield where, turn
                continue
            if answer is None:
                # The items that follow are added to this message, after it has been yielded.
                answer = ChatMessage.model_construct(role="assistant")
                yield where, answer
            if item.type == "function_call":
                answer.tool_calls += (EarlierCall(id=str(item.call_id), name=str(item.name), arguments=item.arguments),)
            elif item.type == "reasoning":
                answer.reasoning += "".join(part.text for part in item.content)
            else:
                answer.content += parts
                answer.name = item.name or answer.name
