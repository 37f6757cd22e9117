"""What the readers of text files share."""

from shoal._data.record import Place


def require_decoded(text: str, place: Place) -> None:
    """Refuse bytes that the encoding could not decode. A guessed code page would train on garbage."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        before = text[max(0, error.start - 20) : error.start]
        raise place.error(
            f"the text after {before!r} is not valid Unicode. Save the file as UTF-8 (in Excel, CSV UTF-8)."
        ) from None
