"""Tries compiling grammars, as a script for `Confined`.

llguidance limits the work of a mask, but not all that of compiling: it can take minutes to join
many patterns, and no thread can be interrupted meanwhile.
"""

import json

import llguidance


def answer(line: str) -> bool:
    for grammar in json.loads(line):
        llguidance.LLMatcher.validate_grammar(grammar)
    return True
