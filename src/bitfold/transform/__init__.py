"""Runs unedited float models on packed weights, by tracing them and replaying the trace."""

from bitfold.transform.interception import intercept
from bitfold.transform.planning import Outcome, Plan, Target
from bitfold.transform.reports import Report, Weight
from bitfold.transform.wrappers.quantized import Quantized, dequantize, report
from bitfold.transform.wrappers.student import Student

__all__ = [
    "Outcome",
    "Plan",
    "Quantized",
    "Report",
    "Student",
    "Target",
    "Weight",
    "dequantize",
    "intercept",
    "report",
]
