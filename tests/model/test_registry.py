import shutil
from pathlib import Path

import pytest

import lcm

mlflow = pytest.importorskip("mlflow")

FORMATS = Path(__file__).parents[1] / "formats"


def test_a_model_that_release_0_1_logged_still_loads_and_predicts(tmp_path, monkeypatch):
    """formats/mlflow-v1/MLmodel is as that release wrote it. It names the module that loads the bundle."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    shutil.copytree(FORMATS / "mlflow-v1", "model")
    shutil.copytree(FORMATS / "bundle-v1", "model/data/bundle")
    client = mlflow.MlflowClient()
    run = client.create_run(client.create_experiment("lcm", str(tmp_path / "artifacts"))).info.run_id
    client.log_artifacts(run, "model", "bundle")
    client.create_registered_model("costs")
    client.create_model_version("costs", f"runs:/{run}/bundle", run)

    graph = FORMATS / "graph-v1.json"
    for uri in (f"runs:/{run}/bundle", "models:/costs/1"):
        (served,) = mlflow.pyfunc.load_model(uri).predict([{"graph": str(graph), "device": "a100"}])
        cost = lcm.predict(lcm.Graph.load(graph), device="a100", bundle=uri, store=None)
        assert served["device_time_ms"]["value"] == cost.device_time_ms.value
        assert cost.device_time_ms.value == pytest.approx(0.0185992, rel=1e-4)
