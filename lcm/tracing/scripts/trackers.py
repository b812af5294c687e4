"""Keeping made-up losses from experiment trackers. Those that write files are diverted like any save."""

import io
import os
import sys
from collections.abc import Callable
from email.message import Message
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.response import addinfourl

from lcm.tracing.scripts.replacing import ImportWatch, nothing, wrap

# Each library's own switch. A script may overrule one, and its requests are then dropped.
_SWITCHES = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
_READS = ("GET", "HEAD", "OPTIONS")


def silence_trackers(imports: ImportWatch, scratch: Path) -> None:
    os.environ.update(_SWITCHES)
    imports.after("wandb.sdk.wandb_init", lambda module: wrap(module, "init", _disabled))
    imports.after("wandb", lambda module: vars(module).update(login=nothing))
    for name in ("torch.utils.tensorboard.writer", "tensorboardX.writer"):
        # With TensorFlow installed, compiled code writes the events.
        imports.after(name, lambda module: setattr(module.FileWriter, "add_event", nothing))

    folder = (scratch / "mlruns").as_uri()

    @cache
    def tracking_store(get_store: Any) -> Any:
        store = get_store(folder, folder)
        wrap(store, "get_run", partial(_any_run, store))
        return store

    def use_scratch_tracking(module: Any) -> None:
        wrap(module, "_get_store", lambda get_store, *args, **kwargs: tracking_store(get_store))

    def use_scratch_registry(module: Any) -> None:
        wrap(module, "_get_store", lambda get_store, *args, **kwargs: get_store(folder, folder))

    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):  # They are those of the real store.
        os.environ.pop(name, None)
    imports.after("mlflow.tracking._tracking_service.utils", use_scratch_tracking)
    imports.after("mlflow.tracking._model_registry.utils", use_scratch_registry)


def drop_uploads(imports: ImportWatch, applies: Callable[[], bool]) -> set[str]:
    """While `applies`, an HTTP request that sends data gets an empty success and is not made.

    The result is the set of the hosts that were spared.
    """
    hosts: set[str] = set()

    def is_dropped(method: str, url: Any) -> bool:
        if dropped := method.upper() not in _READS and applies():
            hosts.add(urlsplit(str(url)).netloc.rpartition("@")[2])
        return dropped

    def by_requests(library: Any, send: Any, adapter: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_dropped(request.method, request.url):
            return send(adapter, request, *args, **kwargs)
        response = library.Response()
        response.status_code, response.raw, response.request = 200, io.BytesIO(b"{}"), request
        return response

    def by_httpx(library: Any, send: Any, transport: Any, request: Any) -> Any:
        dropped = is_dropped(request.method, request.url)
        return library.Response(200, json={}) if dropped else send(transport, request)

    def by_urllib(send: Any, handler: Any, kind: Any, request: Any, **kwargs: Any) -> Any:
        if not is_dropped(request.get_method(), request.full_url):
            return send(handler, kind, request, **kwargs)
        response: Any = addinfourl(io.BytesIO(b"{}"), Message(), request.full_url, 200)
        response.msg = "OK"
        return response

    imports.after("requests.adapters", lambda m: wrap(m.HTTPAdapter, "send", partial(by_requests, m)))
    imports.after("urllib.request", lambda m: wrap(m.AbstractHTTPHandler, "do_open", by_urllib))
    for name in ("httpx", "httpx2"):
        imports.after(name, lambda m: wrap(m.HTTPTransport, "handle_request", partial(by_httpx, m)))
    return hosts


def _disabled(init: Any, *args: Any, **kwargs: Any) -> Any:
    return init(*args, **kwargs | {"mode": "disabled"})


def _any_run(store: Any, get_run: Any, run_id: str) -> Any:
    """A script may resume a run of the real store, which is then made anew here."""
    if store._find_run_root(run_id)[1] is None:
        experiment = sys.modules["mlflow.tracking.fluent"]._active_experiment_id or "0"
        made = store.create_run(experiment, "lcm", 0, [], None).info
        folder = Path(store._get_run_dir(experiment, made.run_id))
        meta = folder / "meta.yaml"
        meta.write_text(meta.read_text().replace(made.run_id, run_id))
        folder.rename(folder.with_name(run_id))
    return get_run(run_id)
