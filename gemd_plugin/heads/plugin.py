"""Registers the GEMD heads, through the same hook that any other package uses."""

from gemd_plugin.plugins import HeadFactory, hookimpl


@hookimpl
def gemd_heads() -> dict[str, HeadFactory]:
    from gemd_plugin.heads.gemd_m import gemd_m
    from gemd_plugin.heads.gemd_multi import gemd_multi
    from gemd_plugin.heads.gemd_t import gemd_t

    return {"gemd_m": gemd_m, "gemd_multi": gemd_multi, "gemd_t": gemd_t}
