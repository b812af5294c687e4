"""Making a bundle: fitting, calibration, evaluation and the record in mlflow."""
