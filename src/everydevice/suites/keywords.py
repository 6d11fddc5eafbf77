"""The keywords that `op_suite` and `module_suite` share, checked and turned into a subject's fields."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import torch

from everydevice.checks.calls import AFTER, GRAD
from everydevice.checks.subject import Claims, Loosening, Refusal, Subject
from everydevice.checks.table import CHECKS
from everydevice.errors import UsageError, unknown
from everydevice.model.names import DTYPE_GROUPS, device_matches, expand_checks, expand_dtypes, split_names
from everydevice.samples.budget import DEFAULT_SECONDS
from everydevice.samples.factory import Inputs
from everydevice.samples.layouts import LAYOUT_NAMES
from everydevice.samples.recipes import Builder, Recipe
from everydevice.samples.sample import Sample, Slot, dtype_name
from everydevice.samples.sizes import Improvised, checked_sizes
from everydevice.samples.spec import SizeRange
from everydevice.samples.sweep import Declaration, Sweep
from everydevice.suites.suite import Suite

Names = str | Iterable[str]
Dtypes = str | torch.dtype | Iterable[str | torch.dtype]
Arguments = bool | int | str | Iterable[int | str]
ErrorTypes = type[BaseException] | tuple[type[BaseException], ...]

_NEEDS = {
    "errors": "errors=[...], or a device other than the CPU",
    "dtypes": "supported=[...]",
    "memory_format": "memory_format=True",
    "autocast": "autocast=True",
    "large": "large=True",
    "state": "a module_suite",
    "out": "an `out` parameter, or inplace=...",
}


class Keywords(TypedDict, total=False):
    reference_device: str
    devices: Names
    dtypes: Dtypes
    checks: Names
    sizes: Mapping[str, SizeRange | Sequence[int] | int]
    layouts: Names
    mutates: Arguments
    aliases: Arguments
    random: bool
    differentiable: bool | None
    tolerance: float | Mapping[Any, Any]
    errors: Iterable[Any]
    supported: Dtypes | Mapping[str, Any]
    memory_format: bool | torch.memory_format
    autocast: bool | Dtypes
    extremes: bool
    large: bool
    tf32: bool
    budget: float


@dataclass(frozen=True)
class Invalid:
    inputs: Inputs
    raises: ErrorTypes = Exception
    match: str | None = None


def error(inputs: Inputs, raises: ErrorTypes = Exception, match: str | None = None) -> Invalid:
    """A call that must raise, or give the warning, for `errors`."""
    classes = raises if isinstance(raises, tuple) else (raises,)
    if not callable(inputs) or not all(isinstance(c, type) and issubclass(c, BaseException) for c in classes):
        raise UsageError(
            "each of `errors` is ed.error(inputs, raises=ValueError, match='...'), or a tuple of those."
        )
    try:
        re.compile(match or "")
    except re.error as problem:
        raise UsageError(f"errors: match={match!r} is not a regular expression: {problem}") from None
    return Invalid(inputs, raises, match)


def parameter_names(*functions: object) -> tuple[str, ...]:
    """Of the positional parameters, from the first function that names them."""
    for function in functions:
        try:
            parameters = inspect.signature(function).parameters.values()  # type: ignore[arg-type]
        except (TypeError, ValueError):
            continue
        if names := [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]:
            return tuple(names)
    return ()


class Declared:
    """One suite's keywords."""

    def __init__(
        self,
        maker: str,
        inputs: Inputs | Iterable[Inputs],
        names: Sequence[str],
        keywords: Keywords,
        own: Sequence[str],
    ) -> None:
        for key in keywords:
            if key not in Keywords.__annotations__:
                raise unknown("keyword", key, (*own, *Keywords.__annotations__), where=maker)
        self._keywords: Mapping[str, Any] = {
            key: value for key, value in keywords.items() if value is not None
        }
        self._maker, self._names = maker, names
        self.inputs = (
            [inputs] if callable(inputs) else list(inputs) if isinstance(inputs, list | tuple) else []
        )
        if not self.inputs or not all(map(callable, self.inputs)):
            raise UsageError(
                f"{maker}: `inputs` is a function such as lambda t: (t('rows', 'n'),), or a list of them."
            )
        self.dtypes = expand_dtypes(self._listed("dtypes", "float32"), where=maker)
        self._sizes = checked_sizes(self._keywords.get("sizes", {}))
        self._chosen = expand_checks(self._listed("checks", ()), where=maker)
        self._mutates, self._aliases = self._arguments("mutates", [0]), self._arguments("aliases", None)
        self._tolerance = _tolerance(self._keywords.get("tolerance", {}), names)

    def _listed(self, key: str, default: Names) -> tuple[str, ...]:
        names = split_names(self._keywords.get(key, default))
        if key in self._keywords and not names:
            raise UsageError(f"{self._maker}: `{key}` is empty, so nothing would be checked.")
        return names

    def _arguments(self, key: str, if_true: list[int] | None) -> set[int | str] | None:
        """None is every argument."""
        given = self._keywords.get(key, False)
        if isinstance(given, bool):
            return (None if if_true is None else set(if_true)) if given else set()
        listed = [given] if isinstance(given, int | str) else list(given)
        named = {self._names[n] for n in listed if isinstance(n, int) and 0 <= n < len(self._names)}
        return {*listed, *named, *(self._names.index(n) for n in listed if n in self._names)}

    def mutates(self, sample: Sample, slot: Slot) -> bool:
        return _among(slot, self._mutates)

    def aliases(self, sample: Sample, slot: Slot) -> bool:
        return _among(slot, self._aliases)

    def wants(self, check: str) -> bool:
        return check in self._chosen

    def subject(
        self,
        finish: Callable[[Sample], Sample] = lambda sample: sample,
        modes: Sequence[str] = (),
        **own: Any,
    ) -> Subject:
        get = self._keywords.get

        def checked(sample: Sample) -> Sample:
            sample = finish(sample)
            if len(self.inputs) == 1 and sample.kind == "base":
                self._check_names(sample)
            return sample

        variants = {
            f"{mode or 'inputs' * bool(number)}{number or ''}": inputs
            for mode in modes or [""]
            for number, inputs in enumerate(self.inputs)
        }
        declaration = Declaration(
            variants,
            self._names,
            self._sizes,
            get("extremes", False),
            get("budget", DEFAULT_SECONDS),
            checked,
        )
        layouts = [name.lower() for name in self._listed("layouts", LAYOUT_NAMES)]
        for name in layouts:
            if name not in (*LAYOUT_NAMES, "all"):
                raise unknown("layout", name, LAYOUT_NAMES, where=self._maker)
        is_random = bool(get("random"))
        shared = {
            "source": lambda dtype, seed, scout: Sweep(declaration, dtype, seed, scout),
            "reference_device": str(get("reference_device", "cpu")),
            "mutates": self.mutates,
            "aliases": self.aliases,
            "is_random": lambda sample: is_random,
            "declares_random": is_random,
            "differentiable": get("differentiable"),
            "layouts": frozenset(LAYOUT_NAMES if "all" in layouts else (*layouts, "contiguous")),
            "real_neg_bit": "layouts" in self._keywords and ("neg" in layouts or "all" in layouts),
            "tolerance": self._tolerance,
            "tf32": get("tf32", False),
            "refusals": self._refusals(finish),
            "claims": self._claims(),
            "memory_format": get("memory_format", False) not in (False, torch.contiguous_format)
            or self.wants("memory_format"),
            "autocast": self._autocast(),
            "large": bool(get("large")) or self.wants("large"),
        }
        return Subject(**shared | own)

    def test(self, subject: Subject, compiled: Callable[[str], Subject]) -> Callable[..., None]:
        devices = self._listed("devices", ())
        undeclared = {
            "dtypes": not subject.claims,
            "state": not subject.round_trips,
            "out": not (subject.with_out or subject.in_place),
        }
        for check in self._chosen:
            if undeclared.get(check):
                raise UsageError(f"{self._maker}: the check {check!r} needs {_NEEDS[check]}.")
        checks = [name for name in CHECKS if not self._chosen or name in self._chosen]
        return Suite(subject, compiled, checks).as_test(devices, self.dtypes)

    def _check_names(self, sample: Sample) -> None:
        """Only a sample shows which arguments there are."""
        valid = {key: None for slot in sample.slots for key in (slot.name, slot.position)}
        for keyword, given in (("mutates", self._mutates), ("aliases", self._aliases)):
            for name in given or ():
                same = {
                    name,
                    *(n for n in given or () if name in self._names and n == self._names.index(str(name))),
                }
                same |= {self._names[name]} if isinstance(name, int) and name < len(self._names) else set()
                if not same & valid.keys():
                    raise unknown(
                        "tensor argument", name, map(str, valid), where=f"{self._maker}: `{keyword}`"
                    )
        labels = [GRAD + slot.name for slot in sample.slots] + [slot.name + AFTER for slot in sample.slots]
        for key in self._tolerance:
            if not re.fullmatch(r"|grad|output(\[.*\])?", key) and not any(
                label.startswith(key) for label in labels
            ):
                valid_keys = ["output", "output[0]", "grad", *labels[: len(sample.slots)]]
                raise unknown("output or gradient", key, valid_keys, where=f"{self._maker}: `tolerance`")

    def _refusals(
        self, finish: Callable[[Sample], Sample]
    ) -> Callable[[torch.dtype, int], Iterator[Refusal]] | None:
        given = self._keywords.get("errors")
        if not given or given is True:
            return None
        listed = (
            given.items()
            if isinstance(given, Mapping)
            else [given]
            if callable(given) or isinstance(given, Invalid)
            else given
        )
        invalids = [
            e if isinstance(e, Invalid) else error(*e) if isinstance(e, tuple | list) else error(e)
            for e in listed
        ]

        def refusals(dtype: torch.dtype, seed: int) -> Iterator[Refusal]:
            for number, invalid in enumerate(invalids):
                builder = Builder(invalid.inputs, self._names, dtype, seed)
                sample, _ = builder.build(Recipe(""), "declared", Improvised(self._sizes, 6, 4).__getitem__)
                yield Refusal(replace(finish(sample), name=f"errors{number}"), invalid.raises, invalid.match)

        return refusals

    def _claims(self) -> Callable[[str, torch.dtype], Claims | None] | None:
        given = self._keywords.get("supported")
        if given is None:
            return None
        by_device = (
            given
            if isinstance(given, Mapping) and not given.keys() <= {"forward", "backward"}
            else {"": given}
        )
        tables = {}
        for device, claimed in by_device.items():
            table = claimed if isinstance(claimed, Mapping) else {"forward": claimed}
            for key in table.keys() - {"forward", "backward"}:
                raise unknown("key", key, ("forward", "backward"), where=f"{self._maker}: `supported`")
            tables[device.lower()] = {
                key: frozenset(expand_dtypes(names, where="`supported`")) for key, names in table.items()
            }

        def claims(device: str, dtype: torch.dtype) -> Claims | None:
            table = next((t for name, t in tables.items() if not name or device_matches(name, device)), None)
            if table is None:
                return None
            forward = table.get("forward", table.get("backward", frozenset()))
            tried = (
                dict.fromkeys((*DTYPE_GROUPS["all"], *sorted(forward)))
                if dtype_name(dtype) == self.dtypes[0]
                else {}
            )
            backward = table.get("backward", forward if self._keywords.get("differentiable") else None)
            return Claims(forward, backward, tuple(name for name in tried if name not in self.dtypes))

        return claims

    def _autocast(self) -> tuple[torch.dtype, ...]:
        if not (self._keywords.get("autocast") or self.wants("autocast")):
            return ()
        narrow = [getattr(torch, name) for name in self.dtypes if name in ("float16", "bfloat16")]
        if not narrow and "float32" not in self.dtypes:
            raise UsageError(f"{self._maker}: `autocast` needs float32, float16 or bfloat16 among `dtypes`.")
        return tuple(narrow) or (torch.float32,)


def _among(slot: Slot, arguments: set[int | str] | None) -> bool:
    return arguments is None or slot.position in arguments or slot.name in arguments


def _tolerance(given: Any, names: Sequence[str]) -> dict[str, Loosening]:
    if not isinstance(given, Mapping) or (given and given.keys() <= {"rtol", "atol"}):
        given = {"": given}
    return {_label(key, names): _loosening(key, value) for key, value in given.items()}


def _label(key: int | str, names: Sequence[str]) -> str:
    if isinstance(key, int):
        return f"output[{key}]"
    if gradient := re.fullmatch(
        r"(?:grad(?:ient)?(?: of |[ :._]))(.+)|grad(?:ient)?\[(.+)\]|(.+)\.grad", key
    ):
        name = next(filter(None, gradient.groups()))
        return GRAD + (
            (names[int(name)] if int(name) < len(names) else f"args[{name}]") if name.isdigit() else name
        )
    return {"gradient": "grad", "out": "output"}.get(key, GRAD + key if key in names else key)


def _loosening(key: object, value: Any) -> Loosening:
    table = (
        value
        if isinstance(value, Mapping)
        else dict(zip(("rtol", "atol"), value, strict=False))
        if isinstance(value, tuple)
        else {"rtol": value, "atol": value}
    )
    if (
        not table
        or not table.keys() <= {"rtol", "atol"}
        or not all(isinstance(n, int | float) and n >= 0 for n in table.values())
    ):
        raise UsageError(
            f"tolerance for {key!r} is {value!r}: give a number from 0, or {{'rtol': ..., 'atol': ...}}."
        )
    return Loosening(**table)
