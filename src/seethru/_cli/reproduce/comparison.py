"""The Markdown tables that compare what each paper states with what is used and measured here."""

from seethru._cli.reproduce.hara import SeparationResults
from seethru._cli.reproduce.lee import RestorationResults
from seethru._cli.reproduce.lee_trial import ITERATION_COUNT, PickupSetup
from seethru._cli.reproduce.plotting import MAX_PSNR_DB
from seethru._lightfield.block_matching import resolve_block_size

_TABLE_HEADER = "| Point | The paper states | Here |\n|---|---|---|"


def format_hara_section(separation: SeparationResults, noise_std: float, seed: int) -> str:
    """Return the section on Hara, Inoue and Urahama, for `separation` at this noise level and seed."""
    fastica_score = (
        "not run: install the `peers` extra" if separation.fastica_db is None else f"{separation.fastica_db:.1f} dB"
    )
    return f"""## Hara, Inoue and Urahama

*Separation of layers from images containing multiple reflections and transparency using cyclic permutation.*
Run on bundled images, as an illustration, with seed {seed}.

{_TABLE_HEADER}
| Scores | None; pictures only | Assumed: PSNR after pairing the layers and fitting each one's gain and offset |
| Window | Not given | Assumed: 5 x 5 pixels |
| Stopping | Not given | Assumed: when a whole cycle changes nothing |
| Mixing ratios | Not given | Assumed: random and positive, each row summing to 1; no rounding |
| Added noise | Not given | {_format_noise(noise_std)} |
| Which ICA | Its reference is to a paper on active contours | Assumed: scikit-learn's FastICA on the pixels |
| Four layers | Its method separates them well, and ICA poorly | \
{separation.four_layers_db:.1f} dB; FastICA {fastica_score}; the mixtures {separation.four_mixtures_db:.1f} dB |
| Nearly singular mixtures | Two matrices, shown as pictures | The worse of two: \
{separation.nearly_singular_db:.1f} dB |
| A case with two panes | Three real photos of a postcard | Simulated, in 8 bits: {separation.two_panes_db:.1f} dB |
"""


def format_lee_section(restoration: RestorationResults, setup: PickupSetup, source: str) -> str:
    """Return the section on Lee, Liliana and Shin. `source` is a phrase that names the images of the objects."""
    row_count, column_count = setup.array.lenses
    pixels = setup.pixels_per_lens
    block_size = resolve_block_size((pixels, pixels), None)
    return f"""## Lee, Liliana and Shin

*Enhanced computational integral imaging system for partially occluded 3D objects using occlusion removal technique
and recursive PCA reconstruction.* Optics Communications, 2010. Run on {source}, with seed {setup.seed}.

{_TABLE_HEADER}
| Array | 30 x 30 pinholes at 1.08 mm; 900 x 900 pixels | {row_count} x {column_count} pinholes at \
{setup.array.pitch_mm:g} mm; {row_count * pixels} x {column_count * pixels} pixels, in 8 bits |
| Gap | Not given | {setup.array.gap_mm:g} mm |
| Scene | Ten faces at 45 mm; a tree at 18 mm | Objects at {setup.z_mm:g} mm; generated trees with few leaves at \
{setup.occluder_z_mm:g} mm; all as wide as the array |
| Added noise | Not given | {_format_noise(setup.noise_std)} |
| Sub-images | 6 x 6 for each face | Assumed: {block_size} x {block_size} pixels from each upright elemental image |
| Block matching | Between two sub-images | Assumed: 3 x 3 windows, against the four adjacent lenses; cut at 0.7 of \
the object's distance, or halfway in disparity between tree and object if that is farther |
| Components | At most 360; 144 are shown | Assumed: all. With 144, {restoration.format_psnr("after_with_144_db")} |
| Threshold | Not given | Assumed: none, so that all {ITERATION_COUNT} iterations run |
| Plain CIIR | 19.46 dB | {restoration.format_psnr("before_db")} |
| After 70 iterations | 36.81 dB | {restoration.format_psnr("after_db")} |
| At another distance | Restored at 51 mm; no number | {restoration.format_psnr("farther_db")} at \
{setup.far_z_mm:g} mm |
| Correlation | Not normalised; its peak rises with the iterations | Normalised: a match \
{restoration.match_peak:.3f}, an unenrolled object {restoration.stranger_peak:.3f} |
| Test objects | The enrolled ones | The same, which favours it. With no gallery, seethru's default gives \
{restoration.format_psnr("default_db")} |

A plane image's PSNR is against the same object picked up with no tree and no noise. Each trial counts as at most
{MAX_PSNR_DB:g} dB, and a mean that includes a capped trial is marked "at least".
"""


def _format_noise(noise_std: float) -> str:
    return f"Gaussian, with a standard deviation of {noise_std:g} of the white level" if noise_std else "None"
