"""Finding heads and data layouts through pluggy's hooks. The built-in ones use the same hooks as any plugin."""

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
from gemd_plugin.data.read_options import Columns, ReadOptions
from gemd_plugin.errors import DataError, PluginError, PluginWarning, check_integer, unknown
from gemd_plugin.files import PathLike, user_path
from gemd_plugin.specs import Spec

if TYPE_CHECKING:
    import datasets

    from gemd_plugin.contract import Head
    from gemd_plugin.data.source import ImageSet

_GROUP = "gemd_plugin"
_SPLITS = {"train": "train", "valid": "valid", "val": "valid", "validation": "valid", "test": "test", "all": "all"}

hookimpl = pluggy.HookimplMarker(_GROUP)
"""The decorator that marks a plugin's hook, such as `gemd_heads`. `Hooks` lists the hooks."""

_hookspec = pluggy.HookspecMarker(_GROUP)

HeadFactory = Callable[..., "Head"]


class Hooks:
    """The hooks that a plugin may implement. An implementation takes only the arguments that it needs.

    Examples:
        >>> @gp.declares(pooled=True)
        ... def cosine(in_channels):
        ...     return gp.create_head("protonet", in_channels, similarity="cosine")
        >>> @gp.hookimpl
        ... def gemd_heads():
        ...     return {"cosine": cosine}
        >>> gemd_heads()["cosine"](8).options["similarity"]
        'cosine'
    """

    @_hookspec
    def gemd_heads(self) -> Mapping[str, HeadFactory] | None:
        """Return heads by name, each as a function `(in_channels, **options) -> Head`.

        `gemd heads` shows the first line of the function's docstring.
        """

    @_hookspec(firstresult=True)
    def gemd_open_dataset(
        self, location: str, split: str, split_file: Path | None, columns: Columns, options: ReadOptions
    ) -> ImageSet | None:
        """Open one split ("train", "valid", "test" or "all") of the data, or return `None` for an unknown layout.

        `options` has the keyword arguments of `open_dataset` as attributes, and `columns` repeats two of them as
        `image` and `label`. If the user names a layout, only the implementations that take `options` are asked.
        """

    @_hookspec(firstresult=True)
    def gemd_write_records(self, source: str, destination: Path, options: dict[str, Any]) -> str | None:
        """Write the data at `source` as records, for `gemd convert`, and return a line that says what was done."""


def list_heads() -> list[str]:
    """List the installed heads: the built-in ones and those of plugins.

    Returns:
        Their names, sorted.

    Examples:
        >>> [name for name in gp.list_heads() if name.startswith("gemd")]
        ['gemd_m', 'gemd_multi', 'gemd_t']
    """
    return sorted(_registry().heads)


def create_head(name: str, in_channels: int | Sequence[int], **options: Any) -> Head:
    """Make a head by its name. To put one on a backbone, `FewShotModel` is shorter.

    Args:
        name: One of `list_heads()`.
        in_channels: The number of channels of the feature maps. For a head that reads several stages, one for each.
        **options: The head's options. `gemd heads NAME` lists them, with the head's paper.

    Returns:
        The head, not yet fitted.

    Raises:
        ValueError: If the name or an option is unknown, or an option has a bad value.
        PluginError: If two plugins use the name.

    Examples:
        >>> head = gp.create_head("gemd_t", in_channels=32, dim=16)
        >>> support = torch.rand(3, 32, 5, 5)
        >>> head.fit_(support, labels=[0, 1, 2])(support).argmax(1)
        tensor([0, 1, 2])
    """
    factory = head_factory(name)
    abilities, defaults = _declared(factory), head_options(name)
    _check_options(name, options)
    widths = list(in_channels) if isinstance(in_channels, list | tuple) else [in_channels]
    if not widths:
        raise ValueError("in_channels must hold at least one number.")
    for width in widths:
        check_integer("in_channels", width)
    if abilities.stages is None and len(widths) > 1:
        raise ValueError(f"{name} reads one stage, so in_channels must be one number, not {in_channels}.")

    head = factory(widths[0] if abilities.stages is None else in_channels, **options)
    head.name = name
    head.options = defaults | options
    if hasattr(factory, "abilities") or hasattr(factory, "stages"):
        head.declared = abilities
    else:  # it may wrap another head, which keeps its abilities, except those that are about that head's options
        without_options: dict[str, Any] = {"shared_reduction": False, "class_token": False, "several_backbones": False}
        head.declared = replace(head.declared, tunable={}, shortcuts=(), former_defaults={}, **without_options)
    if abilities.class_token and head.options.get("class_token"):
        head.stages = (*range(1 - len(widths), 0), "token")
    return head


def _check_options(name: str, options: Mapping[str, Any]) -> None:
    parameters, defaults = inspect.signature(head_factory(name)).parameters, head_options(name)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for option, value in options.items():
        if option not in parameters and not takes_any:
            raise unknown(f"option of {name}", option, list(parameters)[1:])
        if isinstance(defaults.get(option), bool) and not isinstance(value, bool):
            raise ValueError(f"{option} must be true or false, not {value!r}.")


def head_factory(name: str) -> HeadFactory:
    """The function that makes the head."""
    registry = _registry()
    if name not in registry.heads:  # a broken plugin may be the reason
        raise ValueError(" ".join([str(unknown("head", name, list_heads())), *registry.faults]))
    factories = registry.heads[name]
    if len(factories) > 1:
        raise PluginError(_name_clash(name, factories))
    return next(iter(factories.values()))


def head_summary(name: str) -> str:
    """The first line of the head's docstring."""
    summaries = [(inspect.getdoc(factory) or "").partition("\n")[0] for factory in _registry().heads[name].values()]
    return " / ".join(summaries)


def head_options(name: str) -> dict[str, Any]:
    """The head's options and their defaults."""
    parameters = list(inspect.signature(head_factory(name)).parameters.values())[1:]
    return {option.name: option.default for option in parameters if option.default is not option.empty}


def head_abilities(name: str) -> Abilities:
    """What the head's function declares. Options may change some of it; `Head.abilities` includes those."""
    return _declared(head_factory(name))


def stored_spec(name: str, options: Mapping[str, Any]) -> Spec:
    """The head that a file means. Options that are newer than the file get the values of its time."""
    former = head_abilities(name).former_defaults if name in list_heads() else {}
    return Spec(name, {**former, **options})


def stages_in_use() -> set[Stage]:
    """The stages that any installed head reads by default."""
    stages: set[Stage] = set()
    for factories in _registry().heads.values():
        for factory in factories.values():
            stages.update(_declared(factory).stages or (-1,))
    return stages


def _declared(factory: HeadFactory) -> Abilities:
    abilities = getattr(factory, "abilities", Abilities())
    if hasattr(factory, "stages"):  # the first release's way to declare them
        return replace(abilities, stages=tuple(factory.stages))
    return abilities


def open_dataset(
    location: PathLike | datasets.Dataset,
    split: str = "test",
    split_file: PathLike | None = None,
    *,
    layout: str | None = None,
    image_column: str | int | None = None,
    label_column: str | int | None = None,
    split_column: str | int | None = None,
    skip_bad_rows: bool = False,
) -> ImageSet:
    """Open one split of a dataset. Its images are read only when they are needed.

    Args:
        location: A folder, a table of labels, an .npz or .safetensors file, the built-in "digits", a dataset on the
            Hugging Face hub as "hf://owner/name", or a `datasets.Dataset`.
        split: "train", "valid", "test" or "all". A dataset without splits is used whole for each of them.
        split_file: A JSON file with the class names of each split, a list of one split, or a folder of such lists.
        layout: The reader to use: "folders", "table", "parquet", "pixels", "features", "records", "pickles",
            "omniglot", "cub", "aircraft", "cars", "flowers" or "digits". By default it is the first that fits.
        image_column: The column of a table that names the images, by its name or its number from 1.
        label_column: The column that holds the classes, or "one-hot" if each class has a column of marks.
        split_column: The column that holds the splits, or "none". The meaning of its values may follow after a colon,
            as in "fold:0=test,1=valid,*=train", where * stands for all other values.
        skip_bad_rows: Whether to go on without the rows that cannot be used, such as those whose image is missing.

    Returns:
        The images of that split, by class.

    Raises:
        DataError: If the location does not exist, if no reader knows its layout, or if it can be read in two ways.
            The message then names the argument that picks one.

    Examples:
        >>> list(gp.open_dataset("photos", "all").class_names)
        ['blue', 'green', 'red']
    """
    options = ReadOptions(layout, image_column, label_column, split_column, skip_bad_rows)
    if not isinstance(location, str | os.PathLike):
        from gemd_plugin.data.hugging_face import from_hugging_face

        if split_file is not None:
            raise ValueError("A datasets.Dataset is used whole, so split_file cannot apply. Use its filter().")
        return from_hugging_face(location, split_name(split), options)
    images = _dataset_hook(layout)(
        location=os.fspath(location),
        split=split_name(split),
        split_file=None if split_file is None else user_path(split_file),
        columns=options.columns,
        options=options,
    )
    if images is None:
        reason = "holds no layout that gemd reads" if user_path(location).exists() else "does not exist"
        raise DataError(f"{location} {reason}. Give a folder with one sub-folder of images per class, or 'digits'.")
    return images


def _dataset_hook(layout: str | None) -> Any:
    """A plugin that does not take `options` cannot know that the user has named another layout, so it is not asked."""
    implementations = hooks().gemd_open_dataset.get_hookimpls()
    unaware = [each.plugin for each in implementations if layout is not None and "options" not in each.argnames]
    return _registry().manager.subset_hook_caller("gemd_open_dataset", unaware)


def plugin_versions() -> dict[str, str]:
    """The version of each installed package that registers a plugin. gemd-plugin is one of them."""
    return {entry.dist.name: entry.dist.version for entry in entry_points(group=_GROUP) if entry.dist}


def split_name(split: str) -> str:
    """Turn any usual spelling of a split into "train", "valid", "test" or "all"."""
    key = str(split).strip().lower()
    if key not in _SPLITS:
        raise unknown("split", split, dict.fromkeys(_SPLITS.values()))
    return _SPLITS[key]


def hooks() -> Any:
    """The object on which hooks are called."""
    return _registry().manager.hook


@dataclass
class _Registry:
    manager: pluggy.PluginManager
    heads: dict[str, dict[str, HeadFactory]] = field(default_factory=dict)  # by the head's name, then by plugin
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
            heads = _register(manager, entry.load(), label)
        except Exception as error:
            if manager.has_plugin(label):
                manager.unregister(name=label)
            registry.report(f"The plugin {label} is broken and was skipped: {error!r}. Mend or uninstall it.")
            continue
        for name, factory in heads.items():
            registry.heads.setdefault(name, {})[label] = factory
    for name, factories in registry.heads.items():
        if len(factories) > 1:
            registry.report(_name_clash(name, factories))
    if not manager.get_plugins() and not registry.faults:
        raise PluginError("gemd-plugin's entry points are missing. Install it: pip install -e . in the checkout.")
    return registry


def _register(manager: pluggy.PluginManager, plugin: Any, label: str) -> dict[str, HeadFactory]:
    """Register one plugin, and return its heads. Each is asked alone, so that a failure has a known cause."""
    if manager.is_registered(plugin):
        return {}
    manager.register(plugin, label)
    manager.check_pending()
    functions: list[Any] = [hook.function for hook in manager.hook.gemd_heads.get_hookimpls() if hook.plugin is plugin]
    if not functions and hasattr(plugin, "gemd_heads"):  # its author has left out @hookimpl
        functions = [plugin.gemd_heads]
    heads: dict[str, HeadFactory] = {}
    for function in functions:
        heads.update(function() or {})
    if not all(isinstance(name, str) and callable(factory) for name, factory in heads.items()):
        raise TypeError("gemd_heads must map names to functions")
    return heads


def _name_clash(name: str, factories: Mapping[str, HeadFactory]) -> str:
    return f"The head {name!r} is registered by {' and by '.join(factories)}. Rename or uninstall one."
