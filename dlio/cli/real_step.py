"""A real step's figures, in words."""

from typing import Any

from dlio.units import format_seconds


def model_rows(result: dict[str, Any]) -> list[tuple[str, str]]:
    if not (model := result["model"]):
        return []
    size = "" if model["parameters"] is None else f", {model['parameters']:,} parameters"
    device = model["device"] + (f" ({model['device_name']})" if model["device_name"] else "")
    means = f"{model['framework']} {model['framework_version']}, {model['precision']}, on {device}"
    rows = [("Model", f"{model['name']}{size}; {model['phase']} in {means}")]
    if latency := model["latency_seconds"]:
        median, tail = (format_seconds(latency[name]) for name in ("p50", "p99"))
        rows.append(("Latency", f"median {median}, 99th percentile {tail}"))
    if None not in (model["first_loss"], model["last_loss"]):
        equal = "; the ranks' weights are equal" * bool(model["weights_equal"])
        rows.append(("Loss", f"from {model['first_loss']:.4g} to {model['last_loss']:.4g}{equal}"))
    return rows
