"""Results, written down as they come, so that a later failure cannot lose them."""

import statistics
from pathlib import Path

import msgspec

from machinery.options import OPTIONS


class Panel(msgspec.Struct, tag=True):
    """What each contender measured in each round."""

    title: str
    rounds: dict[str, list[float]]


class Figure(msgspec.Struct, tag=True):
    """A row of the table. Without values, it was not measured."""

    name: str
    values: list[float]
    least: float | None
    most: float | None

    @property
    def missed(self) -> bool:
        if not self.values:
            return False
        value = statistics.median(self.values)
        above = self.least is None or value >= self.least
        return not (above and (self.most is None or value <= self.most))

    def __str__(self) -> str:
        if not self.values:
            return f"{self.name:<48}  not measured"
        text = f"{self.name:<48}{statistics.median(self.values):>9.2f}"
        if len(self.values) > 1:
            text += f"  ({min(self.values):.2f} to {max(self.values):.2f})"
        for words, bound in (("at least", self.least), ("at most", self.most)):
            if bound is not None:
                text = f"{text:<78} {'MISSED' if self.missed else 'met'}: {words} {bound:.4g}"
        return text


def record(result: Panel | Figure) -> None:
    if OPTIONS.record:
        with open(OPTIONS.record, "ab") as file:
            file.write(msgspec.json.encode(result) + b"\n")


def read(path: Path) -> list[Panel | Figure]:
    return msgspec.json.Decoder(Panel | Figure).decode_lines(path.read_bytes())


def any_missed() -> bool:
    results = read(Path(OPTIONS.record)) if OPTIONS.record else []
    return any(isinstance(result, Figure) and result.missed for result in results)
