"""A planned request, and the text that a worker writes for it.

The coordinator sends workers only lengths and names, and each worker writes the prompts itself. Workers import this
module, so it must not import numpy.

Synthetic prompts are made of short, common English words, each of which is one token in the usual vocabularies, so
they have a known length without a tokenizer. A prompt opens with words that follow from the run's salt and the
request's number. So no two prompts share a prefix that a server could cache, within a run or between runs with the
same seed.
"""

import hashlib
import itertools
import os
import random
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from trilemma.errors import InputError, needs_extra
from trilemma.files.text import decode_text
from trilemma.protocols.request import SYSTEM_ROLES, Fields, ModelRequest

CountTokens = Callable[[str], int]

WORDS = tuple(
    """
    about after again air all also always and animal answer any are area around ask back bank bed been before best big
    black blue boat body book box boy build business call can car care case change child city class clear close code
    cold come country cut dark data date day deep did dog door down draw dream drive each early earth east eat end even
    eye face fact fall family far farm fast father feel few field file find fire first fish five floor food foot force
    form four free friend from front full game girl give glass gold good great green ground group grow hair half hand
    hard have head heart heat help here high hold home horse hot hour house iron item just keep kind king know land
    large last late learn leave left letter life light line list little live long look love low made make man many map
    market might mind money moon more most mother move much music name near need never new next night north now number
    off old once open order other over own page paper part party people place plan plant play point power price put
    question rain read real red rest right river road rock room round run same school sea second see ship short show
    side sleep small song sound south space stand star start still stone stop street strong sun table take talk team
    tell test text thing think three time town tree turn under view walk wall water week west white wind word
    """.split()  # noqa: SIM905
)
UNIQUE_WORDS = 8  # at the start of a synthetic prompt, or in the salt before a user's prompt
BYTES_PER_TOKEN = 4  # a rule of thumb
MAX_TOKENIZER_BYTES = 200 * 10**6

# Models stop early on noise. This keeps most of them writing until the output limit.
_CLOSING = " and now write a very long story about all of this"
_CLOSING_WORDS = _CLOSING.count(" ")
_CORPUS_WORDS = 2**15
_HUB_PREFIX = "hf:"
_MIN_VOCABULARY_WORDS = 32
_TRIAL_TOKENS = 20_000


class TaskStep(msgspec.Struct, array_like=True, gc=False):
    """Calls that are sent together, `wait_s` after the step before has ended. It adds one message to the history."""

    turn: int
    calls: int
    wait_s: float
    input_tokens: int
    output_tokens: int
    text: str | None = None


class PlannedRequest(msgspec.Struct, array_like=True, gc=False):
    """One call, or a task of several, with all that a worker needs to write it."""

    index: int
    due_s: float | None  # None in a closed loop, where a request is sent when a slot is free
    input_tokens: int  # in all, so with the prefix, the salt and every text of a batch
    output_tokens: int
    segment: int = 0
    batch_size: int | None = None
    prefix_tokens: int = 0  # of a synthetic prefix that the segment's requests have in common
    shared_tokens: int = 0  # what a prefix cache may rightly hold
    prompts: list[bytes] | None = None  # the user's own, each as JSON: messages and fields
    salted: bool = False
    repeated: bool = False  # its prompt was sent before
    blocks: list[str] | None = None  # the names of a traced prompt's prefix blocks
    block_tokens: int = 0
    steps: list[TaskStep] | None = None  # of a task, the first included
    case: int | None = None  # of a golden set

    def sizes(self) -> Iterator[tuple[int, int]]:
        """Yields the input and output tokens of each call, if every reply runs to its limit."""
        if not self.steps:
            yield self.input_tokens, self.output_tokens
            return
        history_tokens = 0
        for step in self.steps:
            history_tokens += step.input_tokens
            yield from [(history_tokens, step.output_tokens)] * step.calls
            history_tokens += step.calls * step.output_tokens


class RequestComposer:
    """Writes the messages of planned requests."""

    def __init__(self, synthetic: "SyntheticText", salt: str) -> None:
        self._synthetic = synthetic
        self._salt = salt

    def first_call(self, request: PlannedRequest, branch: int = 0) -> ModelRequest:
        """Returns the request's only call, or one of the calls with which its task begins."""
        call = ModelRequest([], request.output_tokens, name=f"{self._salt}-{request.index}")
        name = f"{request.index}.{branch}" if branch else str(request.index)
        prefix = ""
        if request.prefix_tokens:
            prefix = self._synthetic.passage(f"prefix {request.segment}", request.prefix_tokens)
        if request.prompts:
            self._fill_from_user_prompts(call, request, name, prefix)
        elif request.batch_size:
            tokens = request.input_tokens // request.batch_size
            call.batch = [self._synthetic.passage(f"{name}:{number}", tokens) for number in range(request.batch_size)]
            call.messages = [chat_message("user", call.batch[0])]
        else:
            pieces = [prefix, *self._synthetic_pieces(request, name)]
            call.messages = [chat_message("user", " ".join(filter(None, pieces)))]
        call.shared_characters = len(prefix)
        return call

    def follow_up(self, name: str, tokens: int) -> str:
        """Returns the synthetic text of a later turn or of a tool's result."""
        return self._synthetic.text(name, tokens)

    def _synthetic_pieces(self, request: PlannedRequest, name: str) -> list[str]:
        """Returns the text of each of a trace's prefix blocks, and then the request's unique text."""
        tokens_left = request.input_tokens - request.prefix_tokens
        pieces = []
        for block in request.blocks or ():
            tokens = min(tokens_left, request.block_tokens)
            pieces.append(self._synthetic.passage(f"block {block}", tokens))
            tokens_left -= tokens
        return [*pieces, self._synthetic.text(name, tokens_left)]

    def _fill_from_user_prompts(self, call: ModelRequest, request: PlannedRequest, name: str, prefix: str) -> None:
        batch = []
        for number, document in enumerate(request.prompts or ()):
            call.messages, call.fields = msgspec.json.decode(document)
            salt = self._synthetic.passage(f"{name}:{number}", UNIQUE_WORDS) if request.salted else ""
            if leading_text := " ".join(filter(None, (prefix, salt))):
                _prepend_text(leading_text, call.messages)
            if request.batch_size:
                batch += call.texts
        call.batch = batch or None


def chat_message(role: str, text: str) -> Fields:
    """Returns a message in OpenAI's form."""
    return {"role": role, "content": text}


def _prepend_text(text: str, messages: list[Fields]) -> None:
    """Puts text at the start of the first message after the system messages, which real traffic shares too."""
    message = next((message for message in messages if message["role"] not in SYSTEM_ROLES), messages[-1])
    content = message.get("content") or ""
    if isinstance(content, list):
        message["content"] = [{"type": "text", "text": text}, *content]
    else:
        message["content"] = f"{text} {content}"


class SyntheticText:
    """Text of any length in tokens, which is the same for the same seed, salt and name.

    `words` replace the default ones where a tokenizer has shown that some of those are not one token.
    """

    def __init__(self, seed: int, salt: str, words: Sequence[str] = WORDS) -> None:
        corpus = [f" {word}" for word in random.Random(seed).choices(words, k=_CORPUS_WORDS)]
        self._corpus = "".join(corpus) * 2  # twice, so that a passage may start anywhere
        self._offsets = list(itertools.accumulate(map(len, corpus * 2), initial=0))
        self._salt = salt
        self._words = words
        has_closing_words = words is WORDS or set(_CLOSING.split()) <= set(words)
        self._closing = _CLOSING if has_closing_words else ""

    def text(self, name: int | str, tokens: int) -> str:
        """Returns a whole prompt, which ends by asking for a long reply if there is room."""
        if not self._closing or tokens < UNIQUE_WORDS + _CLOSING_WORDS:
            return self.passage(name, tokens)
        return self.passage(name, tokens - _CLOSING_WORDS) + self._closing

    def passage(self, name: int | str, tokens: int) -> str:
        """Returns `tokens` words. A shorter passage of one name is the start of a longer one."""
        digest = hashlib.blake2b(f"{self._salt}:{name}".encode(), digest_size=UNIQUE_WORDS + 2).digest()
        opening = " ".join([self._words[byte % len(self._words)] for byte in digest[: min(tokens, UNIQUE_WORDS)]])
        laps, words = divmod(max(0, tokens - UNIQUE_WORDS), _CORPUS_WORDS)
        first_word = int.from_bytes(digest[-2:]) % _CORPUS_WORDS
        start = self._offsets[first_word]
        whole_corpus = self._corpus[start : self._offsets[first_word + _CORPUS_WORDS]] if laps else ""
        return opening + whole_corpus * laps + self._corpus[start : self._offsets[first_word + words]]


def estimate_tokens(text: str) -> int:
    """Returns a text's length at four bytes a token, rounded up."""
    return (len(text.encode(errors="replace")) + BYTES_PER_TOKEN - 1) // BYTES_PER_TOKEN


class Tokenizer:
    """The user's tokenizer: a tokenizer.json, a folder that holds one, or `hf:NAME` on the Hugging Face Hub."""

    def __init__(self, name: str) -> None:
        self.name = name
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        with needs_extra("tokenizer", "--tokenizer"):
            import tokenizers
        try:
            tokenizer: Any = self._load(tokenizers.Tokenizer)
            if hasattr(tokenizer, "compile"):  # from version 1 of the library
                tokenizer.padding = None
                tokenizer.truncation = None
                tokenizer = tokenizer.compile()
            else:
                tokenizer.no_padding()
                tokenizer.no_truncation()
        except InputError:
            raise
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"--tokenizer: {name} is not a tokenizer that can be loaded: {error}"[:400]) from None
        self._encode = tokenizer.encode

    def count(self, text: str) -> int:
        """Returns a text's tokens, without the special tokens that a server adds."""
        return len(self._encode(text, add_special_tokens=False).ids)

    @cached_property
    def words(self) -> list[str]:
        """The synthetic words that are one token wherever they stand, so that a prompt's length needs no counting."""
        candidates = dict.fromkeys([*WORDS, *_CLOSING.split()])
        words = [word for word in candidates if self.count(word) == 1 and self.count(f"{word} {word}") == 2]
        if len(words) >= _MIN_VOCABULARY_WORDS:
            trial = SyntheticText(0, "", words).text(0, _TRIAL_TOKENS)
            if self.count(trial) == _TRIAL_TOKENS:
                return words
        raise InputError(f"--tokenizer: {self.name} does not keep English words whole, so lengths cannot be exact")

    def fit(self, text: str, tokens: int) -> str:
        """Returns the text, cut or repeated to exactly this length."""
        count = self.count(text)
        if count < tokens:
            text = "\n".join([text] * (tokens // max(1, count) + 1))
            count = self.count(text)
        end = len(text)
        while count > tokens:
            end = min(end - 1, end * tokens // count)
            count = self.count(text[:end].rstrip())
        text = text[:end].rstrip()
        missing = tokens - self.count(text)
        if missing <= 0:
            return text
        padding = [self.words[0]] * missing
        return " ".join([text, *padding]).lstrip()

    def _load(self, tokenizer_class: Any) -> Any:
        if self.name.startswith(_HUB_PREFIX):
            return tokenizer_class.from_pretrained(self.name.removeprefix(_HUB_PREFIX))
        path = Path(self.name).expanduser()
        if path.is_dir():
            path /= "tokenizer.json"
        if not path.is_file():
            raise InputError(f"--tokenizer: {path} is not a file; name a tokenizer.json, or hf:NAME to download one")
        if path.stat().st_size > MAX_TOKENIZER_BYTES:
            raise InputError(f"--tokenizer: {path} passes the limit of {MAX_TOKENIZER_BYTES // 10**6} MB")
        return tokenizer_class.from_str(decode_text(path.read_bytes()))
