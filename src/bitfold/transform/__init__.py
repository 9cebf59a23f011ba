"""Runs unedited float models on packed weights, by tracing them and replaying the trace."""

from bitfold.transform.interception import intercept
from bitfold.transform.planning import quantize
from bitfold.transform.quantized import Quantized, report
from bitfold.transform.reports import Report, Weight

__all__ = ["Quantized", "Report", "Weight", "intercept", "quantize", "report"]
