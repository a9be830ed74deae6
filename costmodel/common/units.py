"""Numbers as people read them."""

from collections.abc import Iterable, Sequence


def _scaled(amount: float, base: int, units: Sequence[str]) -> str:
    for unit in units[:-1]:
        if abs(amount) < 999.5:
            return f"{amount:.3g}{unit}"
        amount /= base
    return f"{amount:.4g}{units[-1]}"


def seconds(time_s: float) -> str:
    return _scaled(time_s * 1e9, 1000, (" ns", " us", " ms", " s")) if time_s else "0 s"


def size(count_bytes: float) -> str:
    return _scaled(count_bytes, 1024, (" B", " KiB", " MiB", " GiB", " TiB"))


def count(amount: float) -> str:
    return _scaled(amount, 1000, ("", " k", " M", " G", " T", " P"))


def amount(number: float) -> str:
    """Such as a price or a rate, which reads badly with a prefix or an exponent."""
    return f"{number:,.0f}" if 100 <= abs(number) < 1e15 else f"{number:.3g}"


def money(cost: float) -> str:
    return f"{cost:.2f}" if 0.1 <= cost < 100 else amount(cost)


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def printable(text: str) -> str:
    """A name from a model, with the characters that would steer a terminal spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def plural(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def signed(amount: str) -> str:
    """A change that one of the functions above has spelt."""
    return amount if amount.startswith(("-", "0 ")) else f"+{amount}"


def paragraphs(*sections: Iterable[str]) -> str:
    """Each section's lines, made printable, with a blank line between the sections that have any."""
    return "\n\n".join(filter(None, ("\n".join(map(printable, lines)) for lines in sections)))
