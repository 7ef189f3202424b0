"""Registers the built-in readers and the writer of records, through the same hooks as any other plugin."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from gemd_plugin.files import user_path
from gemd_plugin.plugins import hookimpl

if TYPE_CHECKING:
    from gemd_plugin.data.read_options import ReadOptions
    from gemd_plugin.data.source import ImageSet


@hookimpl(trylast=True)  # nearly any folder can be read as class folders, so other plugins are asked first
def gemd_open_dataset(location: str, split: str, split_file: Path | None, options: ReadOptions) -> ImageSet | None:
    from gemd_plugin.adapters.layouts import open_location

    return open_location(location, split, split_file, options)


@hookimpl(trylast=True)
def gemd_write_records(source: str, destination: Path, options: dict[str, Any]) -> str:
    if "meta_dataset" in options:
        from gemd_plugin.adapters.meta_dataset.official.conversion import convert_download

        return convert_download(options["meta_dataset"], user_path(source), destination, options["workers"])
    from gemd_plugin.adapters.meta_dataset.convert import convert

    return convert(source, destination, **options)
