"""The words that a text becomes before it is spoken."""

import pytest

from tests.support.reading import said

AMERICAN = """
The ticket costs $12.50 today. | The ticket costs twelve dollars and fifty cents today.
It opened in 1984 at 9:00. | It opened in nineteen eighty-four at nine o'clock.
Due 03/04/2027. Call 555-0142. | Due March fourth, twenty twenty-seven. Call five five five, zero one four two.
Great news 🎉🎉 | Great news
The sign said 东京 in red. | The sign said in red.
We did it 👨‍👩‍👧🇺🇸 👍🏽❤️! | We did it!
Tokyo (东京) and Athens (Αθήνα) | Tokyo and Athens
Nguyễn's café, 𝐛𝐨𝐥𝐝 π | Nguyen's café, bold π
$1, $0.99, $1.01, $5.00 | one dollar, ninety-nine cents, one dollar and one cent, five dollars
£3.20, 5€, ¥1,000, 50¢ | three pounds and twenty pence, five euros, one thousand yen, fifty cents
USD 20, 20 EUR, CA$1 | twenty US dollars, twenty euros, one Canadian dollar
$1.5 million, $5k, €2bn | one point five million dollars, five thousand dollars, two billion euros
-$5, $-5, $3.459 | minus five dollars, minus five dollars, three point four five nine dollars
$5-10, $5-$10 million | five to ten dollars, five to ten million dollars
a $5 bill, $9/month | a five dollar bill, nine dollars per month
March 3, 2027 | March third, twenty twenty-seven
Mon, Jan. 5-7 | Monday, January fifth to seventh
3 March, the 1st of May | the third of March, the first of May
25/12/05, on 12/25 | December twenty-fifth, oh five, on December twenty-fifth
2027-03-04T09:30:00Z | March fourth, twenty twenty-seven at nine thirty UTC
in 1066, 1905, 2005 | in ten sixty-six, nineteen oh-five, two thousand five
2048 tokens, the 2024 games | two thousand forty-eight tokens, the twenty twenty-four games
the 1980s, '90s, 2000s | the nineteen eighties, nineties, two thousands
1939-1945 | nineteen thirty-nine to nineteen forty-five
9:05, 9am, 9:30 p.m. | nine oh five, nine AM, nine thirty PM.
14:00, 00:00, 9am–5pm | fourteen hundred, midnight, nine AM to five PM
(555) 123-4567 | five five five, one two three, four five six seven
+44 20 7946 0958 | plus four four, two zero, seven nine four six, zero nine five eight
call 911, PIN 1234, 007 | call nine one one, PIN one two three four, zero zero seven
12345678, 2000000 | one two three four five six seven eight, two million
1st, 22nd, #3, No. 4 | first, twenty-second, number three, number four
2/3, 1 1/2, 2¾, 1/2 tsp | two thirds, one and a half, two and three quarters, half a teaspoon
24/7, 8/10, 4.5/5, 16:9 | twenty-four seven, eight out of ten, four point five out of five, sixteen to nine
10-20%, 800-1000 | ten to twenty percent, eight hundred to one thousand
1 km, 5kg, a 5 km run | one kilometer, five kilograms, a five kilometer run
60 km/h, 16GB, 50 m² | sixty kilometers per hour, sixteen gigabytes, fifty square meters
2 lbs, 5 ml, 5 µg, 3 fl oz | two pounds, five milliliters, five micrograms, three fluid ounces
-5°C, 72 °F, 90° | minus five degrees Celsius, seventy-two degrees Fahrenheit, ninety degrees
5'10", 3x, 2.5M, 1.5s | five feet ten inches, three times, two point five million, one point five seconds
v1.2.3, version 2.10 | version one point two point three, version two point ten
10.0.0.1 | one zero dot zero dot zero dot one
5 - 3 = 2, x < 5, ~5 | five minus three = two, x less than five, about five
mc², 10^-3 | mc squared, ten to the power of minus three
3 × 10^8 m/s, 5 m^2 | three times ten to the power of eight meters per second, five square meters
15 - 5, 5 - 15 | fifteen minus five, five to fifteen
Mon-Fri, c. 1500 | Monday to Friday, circa fifteen hundred
jo_b@example.com. | jo underscore b at example dot com.
<https://www.example.com/a-b?x=1> or example.org. | example dot com slash a dash b or example dot org.
Henry VIII, World War II | Henry the eighth, World War two
Prof. Li vs. the U.S. Army | Professor Li versus the U-S Army
I may march 5 miles, 3 in a row | I may march five miles, three in a row
In May 5 people saw PHP 8 | In May five people saw PHP eight
a 5-year-old, 3 V-shaped cuts | a five-year-old, three V-shaped cuts
"""


@pytest.mark.parametrize("row", AMERICAN.strip().splitlines())
def test_what_an_american_voice_says(row):
    text, expected = row.split(" | ")
    assert said(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "I am sure that May and I will march in August - or not.",
        "The Part I liked was a well-known mp3 of H2O, in 3D and 4K.",
        'No. Malcolm X didn\'t use Node.js, C++ or 0x1F; he said "no" (twice).',
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert said(text) == text


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("en_US", "March fourth"),
        ("en", "March fourth"),
        ("en_GB", "the third of April"),
        ("en-gb-x-rp", "the third of April"),
    ],
)
def test_the_voices_region_orders_a_date_but_never_an_iso_one(code, expected):
    assert said("03/04/2027", code) == f"{expected}, twenty twenty-seven"
    assert "March" in said("2027-03-04", code)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("de_DE", "Wi-Fi 1.000,50 € 9:00"),
        ("ru_RU", "Wi-Fi Москва 1.000,50 € 9:00"),
        ("zh_CN", "Wi-Fi 东京 1.000,50 € 9:00"),
        ("cmn", "Wi-Fi 东京 1.000,50 € 9:00"),
        ("ja_JP", "Wi-Fi 东京 コーヒー 1.000,50 € 9:00"),
        ("el_GR", "Wi-Fi Αθήνα 1.000,50 € 9:00"),
        ("", "Wi-Fi Москва 东京 コーヒー Αθήνα 1.000,50 € 9:00"),
    ],
)
def test_another_language_keeps_its_own_script_and_its_figures(code, expected):
    assert said("**Wi-Fi** Москва 东京 コーヒー Αθήνα 🎉 1.000,50 € 9:00", code) == expected


def test_a_number_too_large_to_name_is_read_digit_by_digit():
    assert said("$" + "7" * 150) == "seven " * 150 + "dollars"
