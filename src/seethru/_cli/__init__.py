"""The command-line interface, batch processing and the browser viewer."""
