"""Reads what a function was traced and compiled to, and finds where low precision was lost."""

from bitfold.audit.auditing import audit
from bitfold.audit.findings import KINDS, Audit, Finding, Product, Source

__all__ = ["KINDS", "Audit", "Finding", "Product", "Source", "audit"]

# As an attribute, `bitfold.audit` is the function. This makes `bitfold.audit.Audit` work there too.
vars(audit).update({name: globals()[name] for name in __all__})
