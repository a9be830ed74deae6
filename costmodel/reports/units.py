"""Numbers as people read them."""

from costmodel.common.units import count, percent, plural, printable, seconds, signed, size

__all__ = ["count", "percent", "plural", "printable", "seconds", "signed", "size"]
