"""Words that the server and the command line share."""


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 1 else "under 1 s"


def span(lowest: int, highest: int) -> str:
    return str(lowest) if lowest == highest else f"{lowest} to {highest}"


def printable(text: str) -> str:
    """A client's text, made safe for logs and terminals."""
    return "".join(c if c.isprintable() else "?" for c in text)
