"""Predicts a continuation from an earlier occurrence of the same n-gram."""

_MAX_NGRAM_LENGTH = 3
_SEARCH_WINDOW = 4096  # tokens


def propose_ngram_tokens(token_ids: list[int], max_tokens: int) -> list[int]:
    """Return up to `2 * n - 1` tokens after the latest earlier match of the last n tokens, for n = 3, 2, 1."""
    token_ids = token_ids[-_SEARCH_WINDOW:]
    text = "".join(map(chr, token_ids))  # `str.rfind` searches faster than a loop over the list
    for ngram_length in range(_MAX_NGRAM_LENGTH, 0, -1):
        match_start = text.rfind(text[-ngram_length:], 0, -1)
        if match_start >= 0:
            token_count = max(0, min(max_tokens, 2 * ngram_length - 1))
            return token_ids[match_start + ngram_length :][:token_count]
    return []
