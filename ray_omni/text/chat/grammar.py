"""Follows an answer through its grammar with llguidance, and says which tokens may come next."""

from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

from ray_omni.common.errors import BadRequest

#: llguidance lets go of the interpreter lock while it compiles, so other requests keep stepping.
_COMPILERS = ThreadPoolExecutor(2, thread_name_prefix="ray_omni-grammar")
#: Verbose errors quote the answer.
_LIMITS = LLParserLimits(verbose_errors=False)


class TokenTable:
    """Each token's bytes. Any token that shows in an answer counts as its text, so grammars need name no tokens."""

    def __init__(self, tokenizer: Tokenizer, hidden: Collection[int], eos_tokens: Collection[int]) -> None:
        eos = sorted(eos_tokens)
        self._hidden = {*hidden, *eos}
        self._as_text: LLTokenizer | None = None
        try:
            self._own = LLTokenizer(tokenizer.to_str(), eos_token=eos, slices=[])
        except ValueError:  # It knows byte-level and byte-fallback tokenizers. Any other still serves free answers.
            self.tokens = [tokenizer.decode([token]).encode() for token in range(tokenizer.get_vocab_size())]
            return
        # `TokenizerWrapper` reads these four, and calls this object to tokenize.
        self.tokens = [self._own.decode_bytes([token]) for token in range(self._own.vocab_size)]
        self.special_token_ids = sorted(self._hidden)
        self.eos_token_id = eos[0]
        self.bos_token_id = None
        self._as_text = LLTokenizer(TokenizerWrapper(self), eos_token=eos)

    def __call__(self, text: str) -> list[int]:
        tokens = self._own.tokenize_str(text)
        return tokens if self._hidden.isdisjoint(tokens) else self._own.greedy_tokenize(text)

    def utf8(self, token: int) -> bytes:
        """A model's head may be wider than its tokenizer."""
        return self.tokens[token] if token < len(self.tokens) else b""

    def compile(self, grammar: str, so_far: Sequence[int]) -> "Future[Matcher]":
        if (tokenizer := self._as_text) is None:
            raise BadRequest("This model's tokenizer does not allow its answers to be held to a schema.", "schema")
        return _COMPILERS.submit(lambda: Matcher(LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS), so_far))


class Matcher:
    def __init__(self, matcher: LLMatcher, so_far: Sequence[int]) -> None:
        self._matcher = matcher
        self.advance(so_far)

    def advance(self, tokens: Sequence[int]) -> None:
        self._matcher.consume_tokens(list(tokens))
        #: A bit for each token that may come next, lowest first.
        self.mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0][:200]
            raise BadRequest(
                f"The answer cannot go on within its schema, which may be too complex ({cause}).", "schema"
            )

    @property
    def is_complete(self) -> bool:
        """Whether nothing more can be added."""
        return self._matcher.is_stopped()
