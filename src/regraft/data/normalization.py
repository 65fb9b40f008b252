"""Text normalization for detecting duplicate rows."""


def normalize_text(text: str) -> str:
    """Return a key that is equal for texts which differ only in letter case and whitespace."""
    return " ".join(text.casefold().split())
