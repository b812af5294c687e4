"""`lcm evaluate`: the errors of a bundle on labels that it was not trained on."""

import json
from typing import Annotated

from typer import Option

from lcm.cli.options import BundleOption, JsonOption
from lcm.cli.train import DataOptions
from lcm.errors import LcmError

VERSION = 1


def command(
    data: DataOptions,
    bundle: BundleOption = None,
    recorded: Annotated[
        bool, Option("--recorded", help="Print the figures of the bundle's training run. It needs no data.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Report a bundle's error on families left out of its training, beside the baselines."""
    from lcm.model.bundle import load_bundle
    from lcm.training.evaluation.bundles import evaluate
    from lcm.training.evaluation.display import as_text

    loaded = load_bundle(bundle)
    figures = loaded.provenance.get("figures") if recorded else evaluate(loaded, *data.examples(loaded))
    if not figures:
        raise LcmError("This bundle has no figures. Pass --data or --store to work some out.")
    document = {"format": "lcm-figures", "version": VERSION, "bundle_hash": loaded.hash, "figures": figures}
    print(json.dumps(document, indent=1) if as_json else as_text(figures))
