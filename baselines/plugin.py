"""Registers the baselines, as any other package would register its heads."""

from gemd_plugin.plugins import HeadFactory, hookimpl


@hookimpl
def gemd_heads() -> dict[str, HeadFactory]:
    from gemd_plugin.baselines.covnet import covnet
    from gemd_plugin.baselines.deepbdc import deepbdc, deepbdc_stl
    from gemd_plugin.baselines.deepemd import deepemd
    from gemd_plugin.baselines.divergences import adm, gjsd
    from gemd_plugin.baselines.frn import frn
    from gemd_plugin.baselines.pooled import protonet, rfs

    return {head.__name__: head for head in (adm, covnet, deepbdc, deepbdc_stl, deepemd, frn, gjsd, protonet, rfs)}
