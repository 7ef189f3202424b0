"""The pluggy hooks, and the lookup of heads and datasets through them. Built-in ones use the same hooks."""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy

from gemd_plugin.abilities import Abilities, Stage
from gemd_plugin.data.location import Columns, Location
from gemd_plugin.errors import DataError, PluginError, PluginWarning, check_integer, unknown
from gemd_plugin.files import PathLike, user_path

if TYPE_CHECKING:
    from gemd_plugin.contract import Head
    from gemd_plugin.data.source import ImageSet

_GROUP = "gemd_plugin"
_SPLITS = {"train": "train", "valid": "valid", "val": "valid", "validation": "valid", "test": "test", "all": "all"}

hookimpl = pluggy.HookimplMarker(_GROUP)
_hookspec = pluggy.HookspecMarker(_GROUP)

HeadFactory = Callable[..., "Head"]


class Hooks:
    """What a plugin may implement."""

    @_hookspec
    def gemd_heads(self) -> Mapping[str, HeadFactory] | None:
        """Names to functions `(in_channels, **options) -> Head`. A docstring's first line describes the head."""

    @_hookspec(firstresult=True)
    def gemd_open_dataset(
        self, location: str, split: str, split_file: Path | None, columns: Columns
    ) -> ImageSet | None:
        """One split ("train", "valid", "test" or "all") of the data at `location`; `None` for another's layout.

        An implementation names only the arguments that it needs.
        """

    @_hookspec(firstresult=True)
    def gemd_write_records(self, source: str, destination: Path, options: dict[str, Any]) -> str | None:
        """Write the data at `source` as records, for `gemd convert`, and return a line that says what was done."""


@dataclass
class _Registry:
    manager: pluggy.PluginManager
    heads: dict[str, dict[str, HeadFactory]] = field(default_factory=dict)  # name -> plugin -> factory
    faults: list[str] = field(default_factory=list)

    def report(self, fault: str) -> None:
        self.faults.append(fault)
        warnings.warn(fault, PluginWarning, stacklevel=2)


@cache
def _registry() -> _Registry:
    """Load every installed plugin. A broken one is named and skipped, so that the others still work."""
    manager = pluggy.PluginManager(_GROUP)
    manager.add_hookspecs(Hooks)
    registry = _Registry(manager)
    for entry in entry_points(group=_GROUP):
        label = f"{entry.name} ({entry.value}, from {entry.dist.name if entry.dist else 'an unknown package'})"
        try:
            plugin = entry.load()
            if manager.is_registered(plugin):
                continue
            manager.register(plugin, label)
            manager.check_pending()
            own: list[Any] = [hook for hook in manager.hook.gemd_heads.get_hookimpls() if hook.plugin is plugin]
            heads = {name: factory for hook in own for name, factory in dict(hook.function() or {}).items()}
            if not own and hasattr(plugin, "gemd_heads"):  # left unmarked
                heads = dict(plugin.gemd_heads() or {})
            if not all(isinstance(name, str) and callable(factory) for name, factory in heads.items()):
                raise TypeError("gemd_heads must map names to functions")
        except Exception as error:
            if manager.has_plugin(label):
                manager.unregister(name=label)
            registry.report(f"The plugin {label} is broken and was skipped: {error!r}. Mend or uninstall it.")
            continue
        for name, factory in heads.items():
            registry.heads.setdefault(name, {})[label] = factory
    for name, owners in registry.heads.items():
        if len(owners) > 1:
            registry.report(_duplicate(name, owners))
    if not manager.get_plugins() and not registry.faults:
        raise PluginError("gemd-plugin's entry points are missing. Install it: pip install -e . in the checkout.")
    return registry


def _duplicate(name: str, owners: Mapping[str, HeadFactory]) -> str:
    return f"The head {name!r} is registered by {' and by '.join(owners)}. Rename or uninstall one."


def hooks() -> Any:
    return _registry().manager.hook


def list_heads() -> list[str]:
    """The names of all installed heads, sorted."""
    return sorted(_registry().heads)


def head_factory(name: str) -> HeadFactory:
    registry = _registry()
    if name not in registry.heads:
        raise ValueError(" ".join([str(unknown("head", name, list_heads())), *registry.faults]))
    owners = registry.heads[name]
    if len(owners) > 1:
        raise PluginError(_duplicate(name, owners))
    return next(iter(owners.values()))


def head_summary(name: str) -> str:
    """The head in one line."""
    summaries = [(inspect.getdoc(factory) or "").partition("\n")[0] for factory in _registry().heads[name].values()]
    return " / ".join(summaries)


def head_abilities(name: str) -> Abilities:
    """What the head declares, before any option has a say."""
    return _declared(head_factory(name))


def _declared(factory: HeadFactory) -> Abilities:
    """A function's `stages` attribute is short for declaring them."""
    abilities = getattr(factory, "abilities", Abilities())
    return replace(abilities, stages=tuple(factory.stages)) if hasattr(factory, "stages") else abilities


def stages_in_use() -> set[Stage]:
    """The backbone's outputs that installed heads read by default."""
    factories = [factory for owners in _registry().heads.values() for factory in owners.values()]
    return {stage for factory in factories for stage in _declared(factory).stages or (-1,)}


def head_options(name: str) -> dict[str, Any]:
    """The head's options and their defaults."""
    parameters = list(inspect.signature(head_factory(name)).parameters.values())[1:]
    return {option.name: option.default for option in parameters if option.default is not option.empty}


def create_head(name: str, in_channels: int | Sequence[int], **options: Any) -> Head:
    """Make the head `name` for maps with `in_channels` channels. `gemd heads NAME` lists its options."""
    factory = head_factory(name)
    parameters = inspect.signature(factory).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for option in options:
            if option not in parameters:
                raise unknown(f"option of {name}", option, list(parameters)[1:])
    widths = list(in_channels) if isinstance(in_channels, list | tuple) else [in_channels]
    for width in widths or [None]:
        check_integer("in_channels", width)
    if _declared(factory).stages is None:
        if len(widths) > 1:
            raise ValueError(f"{name} reads one stage, so in_channels must be one number, not {in_channels}.")
        in_channels = widths[0]  # type: ignore[assignment]
    defaults = head_options(name)
    for option, value in options.items():
        if isinstance(defaults.get(option), bool) and not isinstance(value, bool):
            raise ValueError(f"{option} must be true or false, not {value!r}.")
    head = factory(in_channels, **options)
    head.name, head.options, head.declared = name, {**defaults, **options}, _declared(factory)
    return head


def split_name(split: str) -> str:
    """The usual spellings of a split, as "train", "valid", "test" or "all"."""
    if (key := str(split).strip().lower()) not in _SPLITS:
        raise unknown("split", split, dict.fromkeys(_SPLITS.values()))
    return _SPLITS[key]


def open_dataset(
    location: PathLike,
    split: str = "test",
    split_file: PathLike | None = None,
    *,
    image_column: str | int | None = None,
    label_column: str | int | None = None,
) -> ImageSet:
    """One split of a folder, whose layout is detected, of a table of labels, or of the built-in "digits".

    Args:
        split: "train", "valid", "test" or "all".
        split_file: a JSON file of each split's class names, or a split's list, or a folder of such lists.
        image_column: the column of a table that names the images, by name or by number from 1.
        label_column: the column that holds the classes.
    """
    images = hooks().gemd_open_dataset(
        location=os.fspath(location),
        split=split_name(split),
        split_file=None if split_file is None else user_path(split_file),
        columns=location.columns if isinstance(location, Location) else Columns(image_column, label_column),
    )
    if images is None:
        found = "holds no layout that gemd reads" if user_path(location).exists() else "does not exist"
        raise DataError(f"{location} {found}. Give a folder with one sub-folder of images per class, or 'digits'.")
    return images
