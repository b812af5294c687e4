"""Bundles as mlflow models: writing one that can be registered, and fetching one by its URI."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lcm import __version__
from lcm.errors import LcmError, first_line, require

DEFAULT_TRACKING_URI = "sqlite:///mlflow.db"


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or DEFAULT_TRACKING_URI


def is_uri(source: object) -> bool:
    return isinstance(source, str) and source.startswith(("models:/", "runs:/"))


@contextmanager
def fetched(uri: str) -> Iterator[Path]:
    """The folder of the bundle at `uri`, for as long as the block lasts."""
    mlflow = require("mlflow")
    # A program that has chosen its own server keeps it.
    server = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else tracking_uri()
    if server == DEFAULT_TRACKING_URI and not Path("mlflow.db").exists():
        raise LcmError(f"Cannot fetch {uri}: there is no mlflow.db here. Set MLFLOW_TRACKING_URI.")
    registry = mlflow.get_registry_uri() if mlflow.is_tracking_uri_set() else server
    with tempfile.TemporaryDirectory() as folder:
        try:
            mlflow.artifacts.download_artifacts(
                uri, dst_path=folder, tracking_uri=server, registry_uri=registry
            )
        except Exception as error:  # mlflow passes on whatever its stores raise
            raise LcmError(f"Cannot fetch the bundle {uri}: {first_line(error)}") from error
        cards = sorted(Path(folder).rglob("bundle.json"))
        if not cards:
            raise LcmError(f"There is no lcm bundle at {uri}. A run keeps its own at runs:/RUN_ID/bundle.")
        yield cards[0].parent


def save_model(bundle: Path, folder: Path) -> None:
    """Wrap a saved bundle as an mlflow model. It names a loader, so nothing in it is pickled."""
    require("mlflow.pyfunc").save_model(
        str(folder),
        loader_module="lcm.predictor.served",
        data_path=str(bundle),
        pip_requirements=[f"learned-cost-model=={__version__}"],
    )
