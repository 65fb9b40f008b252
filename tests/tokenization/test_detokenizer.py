import time

import pytest
from fixtures.scripted_models import CHANNEL_TOKENS, create_byte_fallback_tokenizer, create_byte_level_tokenizer
from fixtures.tiny_models import make_tokenizer
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from regraft.tokenization.detokenizer import IncrementalDetokenizer
from regraft.tokenization.reasoning import THINK_TAGS
from regraft.tokenization.token_bytes import get_token_bytes

BYTE_LEVEL = create_byte_level_tokenizer()
BYTE_FALLBACK = create_byte_fallback_tokenizer()
CHANNELS = create_byte_level_tokenizer(CHANNEL_TOKENS)
TOKENIZERS = st.sampled_from([BYTE_LEVEL, BYTE_FALLBACK, make_tokenizer()])
THINKING_TOKENIZERS = [
    BYTE_LEVEL,
    create_byte_level_tokenizer(added_tokens=THINK_TAGS[0]),
    create_byte_level_tokenizer(special_tokens=THINK_TAGS[0]),
]
TEXTS = st.text("ab the é天😀\ufffd\n", max_size=30)


def detokenize(tokenizer, token_ids, prompt_ids=(50,), stop_strings=(), is_reply=False, **options):
    """Return the finished detokenizer, after checking that nothing it reported as stable changed."""
    detokenizer = IncrementalDetokenizer(tokenizer, prompt_ids, stop_strings, is_reply, **options)
    snapshots = []
    for token_id in token_ids:
        detokenizer.add_token(token_id)
        snapshots.append((detokenizer.text[: detokenizer.stable_length], detokenizer.reasoning_text))
    detokenizer.finish()
    for text, reasoning_text in snapshots:
        assert detokenizer.text.startswith(text)
        assert detokenizer.reasoning_text.startswith(reasoning_text)
    return detokenizer


def parse_reply(tokenizer, output, **options):
    detokenizer = detokenize(tokenizer, tokenizer.encode(output), is_reply=True, **options)
    return detokenizer.reasoning_text, detokenizer.text


@given(TOKENIZERS, TEXTS, st.integers(0, 60))
def test_prompt_and_output_join_to_text_at_any_token_boundary(tokenizer, text, prompt_length):
    token_ids = tokenizer.encode(text)
    prompt_ids = token_ids[:prompt_length]
    prompt_bytes = b"".join(get_token_bytes(tokenizer, token_id) for token_id in prompt_ids)
    if tokenizer is BYTE_FALLBACK:
        prompt_bytes = prompt_bytes.removeprefix(b"<s>").removeprefix(b" ")
    output_text = detokenize(tokenizer, token_ids[prompt_length:], prompt_ids).text
    assert prompt_bytes.decode(errors="ignore") + output_text == text


@given(st.lists(st.integers(0, len(BYTE_LEVEL) - 1), max_size=30))
def test_arbitrary_tokens_decode_as_in_transformers(token_ids):
    assert detokenize(BYTE_LEVEL, token_ids).text == BYTE_LEVEL.decode(token_ids, skip_special_tokens=True)


@given(TEXTS, st.lists(st.text("ab天\n", min_size=1, max_size=3), max_size=3))
def test_text_is_cut_before_first_completed_stop_string(text, stop_strings):
    matches = sorted((text.find(stop) + len(stop), text.find(stop)) for stop in stop_strings if stop in text)
    detokenizer = detokenize(BYTE_LEVEL, BYTE_LEVEL.encode(text), stop_strings=stop_strings)
    assert detokenizer.text == (text[: matches[0][1]] if matches else text)
    assert detokenizer.is_stopped == bool(matches)


@pytest.mark.parametrize(
    ("stop_string", "expected", "is_stopped"),
    [
        ("<|im_start|>", "a\n", True),
        ("\n<|im_start|>user", "a", True),
        ("<|im_start|>system", "a\nuser b", False),
        ("b<|im_end|>", "a\nuser b", False),
        ("|", "a\nuser b", False),
    ],
)
def test_stop_string_may_contain_special_token(stop_string, expected, is_stopped):
    detokenizer = detokenize(BYTE_LEVEL, BYTE_LEVEL.encode("a\n<|im_start|>user b"), stop_strings=[stop_string])
    assert (detokenizer.text, detokenizer.is_stopped) == (expected, is_stopped)


def test_special_tokens_are_kept_on_request():
    text = "a<|im_start|>b"
    assert detokenize(BYTE_LEVEL, BYTE_LEVEL.encode(text), skip_special_tokens=False).text == text


def test_wordpiece_tokens_keep_their_spacing():
    backend = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "play": 2, "##ing": 3}, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.decoder = decoders.WordPiece()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="[UNK]")
    assert detokenize(tokenizer, [2, 3, 1], prompt_ids=[1]).text == " playing a"


def test_leading_space_is_removed_from_reply_but_not_from_continuation():
    assert parse_reply(BYTE_LEVEL, " four") == ("", "four")
    assert parse_reply(BYTE_LEVEL, " four", is_continuation=True) == ("", " four")


@pytest.mark.parametrize("tokenizer", THINKING_TOKENIZERS, ids=["text", "added", "special"])
@pytest.mark.parametrize(
    ("output", "is_open", "expected"),
    [
        (" <think>\nadd < 2\n</think>\n\nfour", False, ("add < 2", "four")),
        ("add\n</think>\n\nfour", True, ("add", "four")),
        ("<think>add</think>four", True, ("add", "four")),
        ("<think>unfinished </th", False, ("unfinished </th", "")),
        ("<thin", False, ("", "<thin")),
        ("add</think>four", False, ("", "add</think>four")),
    ],
)
def test_think_block_is_separated_from_answer(tokenizer, output, is_open, expected):
    assert parse_reply(tokenizer, output, open_think_tags=THINK_TAGS[0] if is_open else None) == expected


def test_stop_strings_apply_to_answer_unless_they_contain_a_tag():
    output = "<think>a\nb</think>c\nd"
    assert parse_reply(BYTE_LEVEL, output, stop_strings=["\n"]) == ("a\nb", "c")
    assert parse_reply(BYTE_LEVEL, output, stop_strings=["</think>"]) == ("a\nb", "")


ANALYSIS = "<|channel|>analysis<|message|>Greet.<|end|><|start|>assistant"
TOOL_CALL = "<|channel|>commentary to=functions.add <|constrain|>json<|message|>{}"


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (f"{ANALYSIS}<|channel|>final<|message|>Hello!", ("Greet.", "Hello!")),
        (f"{ANALYSIS}{ANALYSIS}<|channel|>fin", ("Greet.\nGreet.", "")),
        (f"{ANALYSIS}{TOOL_CALL}", ("Greet.", TOOL_CALL)),
        (
            " to=functions.add<|channel|>commentary<|message|>{}",
            ("", "to=functions.add<|channel|>commentary<|message|>{}"),
        ),
        (" to=self<|message|>Greet.<|eom|><|start|>assistant to=user<|message|>Hi", ("Greet.", "Hi")),
        ("to be", ("", "to be")),
    ],
)
def test_channels_are_separated(output, expected):
    assert parse_reply(CHANNELS, output) == expected


def test_raw_completion_keeps_channel_markers():
    output = f"{ANALYSIS}<|channel|>final<|message|>Hello!"
    assert detokenize(CHANNELS, CHANNELS.encode(output)).text == output


def test_cost_is_linear_in_token_count():
    long_token = "word " * 200
    tokenizer = create_byte_level_tokenizer(added_tokens=[long_token])
    [token_id] = tokenizer.encode(long_token)

    def measure_seconds(token_count):
        detokenizer = IncrementalDetokenizer(tokenizer, [50], ["\nUser:"], is_reply=True)
        start_time = time.process_time()
        for _ in range(token_count):
            detokenizer.add_token(token_id)
        return time.process_time() - start_time

    assert measure_seconds(16_000) < 32 * measure_seconds(2_000) + 0.1  # quadratic growth is a factor of 64
