"""A call that fills the context has its shortened prompt prepared between turns."""

import asyncio

from tests.api.harness import Scripted, serving
from tests.api.test_turn_taking import settle


async def take_turn(call, number):
    await call.type(f"turn{number} " + "word " * 4)
    await call.answer()


def first_turn(request):
    return request.messages[0].parts[0].split()[0]


async def talk_until_a_shorter_prompt_is_prepared(call, service):
    service.during_prefill = asyncio.Event()
    for number in range(80):
        await take_turn(call, number)
        await settle(call)
        if service.prefills and first_turn(service.prefills[-1]) != "turn0":
            return number + 1
    raise AssertionError("Nothing was prepared.")


async def test_turns_use_the_old_prompt_until_the_short_one_is_ready():
    service = Scripted(context=500)
    async with serving(service) as api, api.realtime(max_output_tokens=8) as call:
        number = await talk_until_a_shorter_prompt_is_prepared(call, service)
        prepared = first_turn(service.prefills[-1])
        await take_turn(call, number)
        assert first_turn(service.requests[-1]) == "turn0" and not call.seen("conversation.item.deleted")
        service.during_prefill.set()
        await call.until("conversation.item.deleted")
        asked = len(service.requests)
        await take_turn(call, number + 1)
    assert [first_turn(request) for request in service.requests[asked:]] == [prepared]


async def test_a_turn_that_no_longer_fits_takes_the_prompt_that_was_being_prepared():
    service = Scripted(context=500)
    async with serving(service) as api, api.realtime(max_output_tokens=8) as call:
        number = await talk_until_a_shorter_prompt_is_prepared(call, service)
        prepared = first_turn(service.prefills[-1])
        while first_turn(service.requests[-1]) == "turn0":
            await take_turn(call, number := number + 1)
    assert first_turn(service.requests[-1]) == prepared
