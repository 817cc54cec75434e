"""Shared types, errors, diagnostics, option validation, JIT compilation and threads."""
