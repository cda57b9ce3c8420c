"""Refusals that clients expect in the normal course of a call. They know them by OpenAI's codes, and go on."""

from ray_omni.common.errors import BadRequest


class NothingToCancel(BadRequest):
    code = "response_cancel_not_active"


class AlreadyAnswering(BadRequest):
    code = "conversation_already_has_active_response"


class EmptyCommit(BadRequest):
    code = "input_audio_buffer_commit_empty"


class DuplicateItem(BadRequest):
    code = "item_create_duplicate_item_id"


class NothingToRetrieve(BadRequest):
    code = "item_retrieve_invalid_item_id"


class NothingToTruncate(BadRequest):
    code = "item_truncate_invalid_item_id"


class NothingToDelete(BadRequest):
    code = "item_delete_invalid_item_id"


class UnknownCall(BadRequest):
    code = "invalid_tool_call_id"


class Superseded(BadRequest):
    code = "call_resumed_elsewhere"
