"""The base class of every public result."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from seethru._api.result_files import ResultWriter, stage_result_directory, validate_output_directory_name
from seethru._core.arrays import Array
from seethru._core.diagnostics import Diagnostic, compute_grade
from seethru._core.fork_safety import block_forks
from seethru._core.messages import format_verdict
from seethru._core.options import Grade, OutputFormat, validate_choice
from seethru._io.paths import REPORT_FILENAME, PathLike, read_manifest
from seethru._io.preview import encode_montage_png


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Result:
    """What every result has.

    Attributes:
        diagnostics: What was done, and what limits the result's reliability, as data.
    """

    diagnostics: tuple[Diagnostic, ...]
    _input_paths: tuple[Path, ...] = ()  # absolute; `save` never replaces them
    _JOB: ClassVar[str]  # the command that writes this type of result
    _FILE_STEM_PATTERN: ClassVar[str]  # a regular expression for the stems of the files that `_write_files` writes

    @property
    def trust(self) -> Grade:
        """How far the evidence supports the result: "good", "fair" or "poor", the worst grade in `diagnostics`."""
        return compute_grade(self.diagnostics)

    @property
    def verdict(self) -> str:
        """The messages of `diagnostics`, as one line."""
        return format_verdict(self.diagnostics)

    @property
    def facts(self) -> dict[str, Any]:
        """What was estimated or assumed, by name."""
        return {}

    @block_forks
    def report(self) -> dict[str, Any]:
        """Return `trust`, `verdict`, `diagnostics` and `facts` as one dictionary of JSON values."""
        diagnostics = [diagnostic.to_json() for diagnostic in self.diagnostics]
        return {"trust": self.trust, "verdict": self.verdict, "diagnostics": diagnostics} | self.facts

    @block_forks
    def save(
        self, output_directory: PathLike, *, format: OutputFormat | None = None, force: bool = False
    ) -> list[Path]:
        """Write the files that the command writes: the images, summary.png and report.json.

        Args:
            output_directory: Where the files go. They appear together, or not at all.
            format: "png", "tiff" or "jpeg"; None for one that loses nothing of the input.
            force: Replace the results of an earlier run. An input is never replaced.

        Returns:
            The paths of the files, sorted by name.

        Raises:
            OutputError: The directory holds results already, or cannot be written.

        Examples:
            >>> import tempfile, seethru
            >>> from seethru.simulation.mixtures import glass_photos
            >>> with tempfile.TemporaryDirectory() as directory:
            ...     paths = seethru.clear(glass_photos(shape=(96, 128)).photos).save(directory)
            >>> [path.name for path in paths]
            ['clear.png', 'removed.png', 'report.json', 'seen.png', 'summary.png']
        """
        if format is not None:
            validate_choice("format", format, OutputFormat)
        validate_output_directory_name(Path(output_directory))
        with stage_result_directory(
            Path(output_directory),
            {"job": self._JOB, "inputs": list(self._input_paths), "options": {}},
            format=format,
            force=force,
            protected_paths=self._input_paths,
            file_stem_pattern=self._FILE_STEM_PATTERN,
        ) as writer:
            write_result(writer, self)
            names = read_manifest(writer.path / REPORT_FILENAME)
        return [Path(output_directory, name) for name in sorted(names)]

    def _write_files(self, writer: ResultWriter) -> None:
        """Write every file except the report."""
        raise NotImplementedError

    def _get_preview_images(self) -> dict[str, Array]:
        """Return the (H, W[, 3]) images that a notebook shows, by label."""
        raise NotImplementedError

    def _repr_png_(self) -> bytes:
        return encode_montage_png(self._get_preview_images())


def write_result(writer: ResultWriter, result: Result) -> None:
    """Write the images, the summary and the report of `result`. `Result.save` and the commands both call this."""
    result._write_files(writer)
    writer.write_report(result.report())
