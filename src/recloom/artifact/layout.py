"""The names in a run folder and in a bundle. docs/commands.md says what each holds."""

RUN_MANIFEST, BUNDLE_MANIFEST = "run.json", "bundle.json"
CONFIG, WEIGHTS = "config.toml", "model.safetensors"

# These are only in a run.
SAMPLE, CACHE, CHECKPOINTS = "sample.npz", "cache", "checkpoints"
HISTORY, PREDICTIONS, TENSORBOARD = "history.jsonl", "predictions.parquet", "tensorboard"
REFIT = "refit"  # It holds the checkpoints of a refit until that has finished.
BEST, REPORT, TRACES, WORKLOAD = "best.json", "report.html", "traces", "workload.json"

# This is only in a bundle.
ONNX = "model.onnx"
