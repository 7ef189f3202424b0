"""Joins the page's template, style, scripts and data into one HTML file."""

import base64
import json
from collections.abc import Mapping
from importlib.resources import files
from string import Template
from typing import Any

from gemd_plugin.files import PathLike, write_text
from gemd_plugin.outputs import Kind, starts_like

PAGE = Kind(
    "a page of gemd score", starts_like(rb'<!doctype html>.{0,100}<meta name="generator" content="gemd score">')
)


def write_page(path: PathLike, data: Mapping[str, Any]) -> None:
    """The scripts are modules. The page's import map gives each its name, and holds its source as a data URL."""
    folder = files(__package__) / "page_files"
    modules = {
        file.name.removesuffix(".js"): f"data:text/javascript;base64,{base64.b64encode(file.read_bytes()).decode()}"
        for file in folder.iterdir()
        if file.name.endswith(".js")
    }
    template = Template((folder / "page.html").read_text("utf-8"))
    page = template.substitute(
        style=(folder / "page.css").read_text("utf-8"),
        modules=json.dumps({"imports": modules}, sort_keys=True),
        # With "<" escaped, no name can close the script element that holds the data.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )
    write_text(path, page)
