"""What the catalogues do not say about their entries, and why each is so by design."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

_VALUES = ("reference", "gradient", "layout", "memory", "repeat", "out")


@dataclass(frozen=True)
class Quirk:
    names: str  # patterns, separated by spaces
    reason: str
    skips: tuple[str, ...] = ()  # checks
    mutates: tuple[int | str, ...] = ()  # arguments
    on_cpu: tuple[int | str, ...] = ()  # arguments that stay there on any device
    invariants: bool = False  # compare what the catalogue derives from the result, and not the result
    own_dtype: bool = False  # a wider dtype gives another function, and so no reference
    second_opinion: bool = True


QUIRKS = (
    Quirk(
        "as_strided*",
        "it addresses storage, so its result depends on the layout",
        ("layout", "memory", "out"),
    ),
    Quirk(
        "as_strided.partial_views",
        "it reads storage outside its argument",
        (*_VALUES, "mutation", "fake", "errors", "dtypes"),
    ),
    Quirk(
        "resize_ resize_as_",
        "it exposes storage, in storage order",
        ("layout", "memory", "out"),
        mutates=(0,),
    ),
    Quirk("nextafter view_as_real frexp", "its result depends on the dtype's bits", own_dtype=True),
    Quirk(
        "linalg.eig* linalg.svd svd *_lowrank",
        "vectors are unique only up to sign and order",
        ("out",),
        invariants=True,
    ),
    Quirk("tensor_split", "its indices stay on the CPU", on_cpu=(1,)),
)


def quirks_of(name: str) -> list[Quirk]:
    return [quirk for quirk in QUIRKS if any(fnmatchcase(name, pattern) for pattern in quirk.names.split())]
