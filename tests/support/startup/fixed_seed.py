"""Has a server give seed 0 to every request that brings none.

The agent libraries cannot send a seed. With a new one in each run, Piper's noise changes, and now and then an
independent listener mishears a word.
"""

import secrets

VARIABLE = "RAY_OMNI_TEST_FIXED_SEED"
#: `Frontend.plan` draws this many bits. Other draws, such as NumPy's, stay random.
_SEED_BITS = 63


def install():
    draw = secrets.randbits
    secrets.randbits = lambda bits: 0 if bits == _SEED_BITS else draw(bits)
