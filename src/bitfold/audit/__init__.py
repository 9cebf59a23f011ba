"""Reads what a function was traced and compiled to, and finds where low precision was lost."""

from bitfold.audit.auditing import audit
from bitfold.audit.findings import KINDS, Audit, Finding, Product, Source

__all__ = ["KINDS", "Audit", "Finding", "Product", "Source", "audit"]
