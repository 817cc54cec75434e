"""Opening a job's output directory from a command's options."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from seethru._api.result_files import ResultWriter, stage_result_directory, validate_output_directory_name
from seethru._cli.options import ImageOutputOptions, flatten_options, list_option_paths


def open_result_directory(
    output: ImageOutputOptions, inputs: Sequence[Path], *, job: str, options: Any = None, file_stem_pattern: str = ""
) -> AbstractContextManager[ResultWriter]:
    """Stage an output directory, which moves to `output.path` only if the block completes.

    Args:
        output: The destination. An existing result is rejected before the block runs, unless `output.force` is set.
        inputs: What the job reads. These, and the files that `options` names, are never replaced.
        job: The command's name, for the report.
        options: The job's dataclass of options, for the report.
        file_stem_pattern: A regular expression for the stems of the job's files, except the summary and the report.

    Returns:
        A context manager that yields the writer of the staging directory.
    """
    header = {"job": job, "inputs": list(inputs), "options": {} if options is None else flatten_options(options)}
    if output.fingerprint:
        header["fingerprint"] = output.fingerprint
    else:  # a batch may name a scene's directory after its file
        validate_output_directory_name(output.path)
    return stage_result_directory(
        output.path,
        header,
        format=output.format,
        force=output.force,
        protected_paths=inputs if options is None else [*inputs, *list_option_paths(options)],
        file_stem_pattern=file_stem_pattern,
    )
