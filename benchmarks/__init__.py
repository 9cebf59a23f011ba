"""Speed, memory and quality, beside the peers. Run `python -m benchmarks --help`."""

import os
import sys

# The peers send usage statistics by default, starting when they are imported. ONNX Runtime has a
# switch. OpenVINO and NNCF send nothing if they cannot import their telemetry package.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["ENABLE_RUNTIME_UPTIME_TELEMETRY"] = "0"  # torchax would turn it on, for TPUs.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
