"""When Piper says each written word, and what a truncated answer keeps by that."""

import pytest

from ray_omni import Request, SpokenWord
from ray_omni.api.realtime.played import played_by_times
from tests.support.hearing import hear, word_error_rate
from tests.support.rig import Rig

BILL = "You owe **$1,284.75** by 03/17/2027, on account 90417736. Please pay at the front desk before you leave today."


@pytest.mark.slow
async def test_an_independent_listener_hears_the_words_that_their_times_say_were_played():
    rig = Rig("en_US-ljspeech-medium")
    request = Request(say=BILL, speak=True, seed=0, return_word_times=True)
    reply = await rig.one(request)
    words, rate = reply.words, reply.audio.sample_rate
    assert [word.text for word in words] == BILL.replace("*", "").split()
    assert words[2].end_s - words[2].start_s > 2 and 0 <= reply.audio.seconds - words[-1].end_s < 0.6

    def heard(first, last):
        return hear(reply.audio.samples[round(rate * words[first].start_s) : round(rate * words[last].end_s)], rate)

    assert word_error_rate("You owe $1,284.75", heard(0, 2)) == 0
    assert word_error_rate("Please pay at the front desk", heard(8, 13)) == 0
    assert played_by_times(BILL, words, words[2].end_s + 0.01, is_whole=True) == "You owe **$1,284.75**"
    assert played_by_times(BILL, words, words[2].end_s - 0.5, is_whole=True) == "You owe"

    again = rig.begin(request)
    heard_before = rig.channel.counters["received_audio"]
    await rig.until(lambda: rig.channel.counters["received_audio"] > heard_before + 3 * rate)
    rig.crash("talker")
    await rig.until(again.done)
    assert again.result().words == words


def test_text_that_the_voice_has_not_reached_is_never_kept():
    words = [SpokenWord("One,", 0, 0.4), SpokenWord("two.", 0.5, 0.9)]
    assert played_by_times("*One*, two. Three", words, 5, is_whole=False) == "*One*, two."
    assert played_by_times("*One*, two. 🙂", words, 5, is_whole=True) == "*One*, two. 🙂"
    assert played_by_times("*One*, two.", words, 0.2, is_whole=True) == ""
