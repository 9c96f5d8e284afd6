"""Text for a terminal."""


class Text(str):
    """Text that shows as itself at a prompt, without quotes."""

    def __repr__(self) -> str:
        return str(self)


def printable(name: object) -> str:
    """A user's name for something, with any control character spelt out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(name))


def aligned(table: list[list[str]], left: int = 0) -> list[str]:
    """The rows of a table, with each column after the first `left` flush right."""
    widths = [max(len(row[j]) for row in table if j < len(row)) for j in range(len(table[0]))]
    pads = [str.ljust] * left + [str.rjust] * (len(widths) - left)
    return ["  ".join(pad(c, width) for pad, c, width in zip(pads, row, widths)) for row in table]


def shortened(name: object, width: int) -> str:
    """`printable`, with dots in place of the middle if it is longer than `width`."""
    text = printable(name)
    head = (width - 1) // 2
    return text if len(text) <= width else f"{text[:head]}..{text[head + 2 - width :]}"
