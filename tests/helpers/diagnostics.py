"""Inspecting the diagnostics of a result."""


def get_codes(result):
    return {diagnostic.code for diagnostic in result.diagnostics}
