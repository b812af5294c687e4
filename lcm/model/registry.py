"""Bundles as mlflow models: writing one that can be registered, and fetching one by its URI."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lcm import __version__
from lcm.errors import LcmError, first_line, require

DEFAULT_TRACKING_URI = "sqlite:///mlflow.db"
TIMEOUT_S = 5
_DATABASE_SERVERS = ("postgresql", "mysql", "mssql")


@contextmanager
def mlflow_settings(timeout_s: int = TIMEOUT_S) -> Iterator[None]:
    """No telemetry, and little patience, for whatever the user has not set. Import mlflow inside it.

    mlflow takes these only from the environment. Its own defaults wait for minutes on a server that is down.
    """
    ours = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_HTTP_REQUEST_TIMEOUT": str(timeout_s),
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    }
    added = {name: value for name, value in ours.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def try_database(uri: str) -> None:
    """Raise if `uri` names a database server that refuses. mlflow would try it again for 100 s."""
    if uri.startswith(_DATABASE_SERVERS):
        require("sqlalchemy").create_engine(uri).connect().close()


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or DEFAULT_TRACKING_URI


def is_uri(source: object) -> bool:
    return isinstance(source, str) and source.startswith(("models:/", "runs:/"))


@contextmanager
def fetched(uri: str) -> Iterator[Path]:
    """The folder of the bundle at `uri`, for as long as the block lasts."""
    with tempfile.TemporaryDirectory() as folder:
        _download(uri, folder)
        cards = sorted(Path(folder).rglob("bundle.json"))
        if not cards:
            raise LcmError(f"There is no lcm bundle at {uri}. A run keeps its own at runs:/RUN_ID/bundle.")
        yield cards[0].parent


@mlflow_settings()
def _download(uri: str, folder: str) -> None:
    mlflow = require("mlflow")
    # A program that has chosen its own server keeps it.
    server = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else tracking_uri()
    if server == DEFAULT_TRACKING_URI and not Path("mlflow.db").exists():
        raise LcmError(f"Cannot fetch {uri}: there is no mlflow.db here. Set MLFLOW_TRACKING_URI.")
    registry = mlflow.get_registry_uri() if mlflow.is_tracking_uri_set() else server
    try:
        try_database(server)
        mlflow.artifacts.download_artifacts(uri, dst_path=folder, tracking_uri=server, registry_uri=registry)
    except Exception as error:  # mlflow passes on whatever its stores raise
        raise LcmError(f"Cannot fetch the bundle {uri}: {first_line(error)}") from error


@mlflow_settings()
def save_model(bundle: Path, folder: Path) -> None:
    """Wrap a saved bundle as an mlflow model. It names a loader, so nothing in it is pickled."""
    require("mlflow.pyfunc").save_model(
        str(folder),
        loader_module="lcm.predictor.served",
        data_path=str(bundle),
        pip_requirements=[f"learned-cost-model=={__version__}"],
    )
