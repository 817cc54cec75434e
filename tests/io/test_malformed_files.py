"""Files with false size headers or random corruption are either read or rejected with a one-line InputError."""

import io
import struct
import tracemalloc
import zipfile
import zlib

import numpy as np
import pytest
import tifffile
from helpers.rigs import INTRINSICS, PARAMETERS, VERSION_1, write_colmap_model, write_matrix_list
from helpers.sample_files import make_grid_views
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.io import savemat

from seethru import InputError, LightField, read_light_field, write_light_field
from seethru._io.image_stack import load_images
from seethru._io.image_writer import encode_png, write_image
from seethru._io.light_fields.view_grid import infer_grid_from_names, select_view_files
from seethru._io.limits import MAX_BYTES, check_array_size, check_pixel_count
from seethru._io.rig import parse_geometry, read_benchmark_parameters, read_rig

VIEWS = make_grid_views((2, 2), (16, 16))
TOKENS = [b"", b"-", b"0", b"1e999", b"9" * 30, b"null", b"[]", b"{}", b'"', b" ", b"\n", b"\xff", b"\0", b",", b"nan"]


def write_oversized_png(path, side):
    content = bytearray(encode_png(VIEWS[0, 0]))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)


def write_oversized_tiff(path, side):
    tifffile.imwrite(path, VIEWS[0, 0], metadata=None, compression="zlib")
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            tiff.pages.first.tags[tag].overwrite(side, dtype="I")


def write_oversized_numpy(path, side):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "|u1", "fortran_order": False, "shape": (2, 2, side, side)}
    )
    path.write_bytes(header.getvalue())
    if path.suffix == ".npz":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("views.npy", header.getvalue())


def write_oversized_hdf5(path, side):
    with pytest.importorskip("h5py").File(path, "w") as store:
        store.create_dataset("LF", (2, 2, side, side), "u1", chunks=True)


def write_oversized_mat(path, side):
    savemat(path, {"LF": VIEWS[..., 0]})
    path.write_bytes(path.read_bytes().replace(struct.pack("4i", 2, 2, 16, 16), struct.pack("4i", 2, 2, side, side)))


OVERSIZED_FILE_WRITERS = {
    "png": write_oversized_png,
    "tif": write_oversized_tiff,
    "npy": write_oversized_numpy,
    "npz": write_oversized_numpy,
    "h5": write_oversized_hdf5,
    "mat": write_oversized_mat,
    "ppm": lambda path, side: path.write_text(f"P6 {side} {side} 255\n"),
}


@pytest.mark.parametrize("suffix", OVERSIZED_FILE_WRITERS)
@pytest.mark.parametrize(("side", "message"), [(2_000_000, "past the limit"), (20_000, "declares")])
def test_oversized_header_is_rejected_before_allocation(tmp_path, suffix, side, message):
    OVERSIZED_FILE_WRITERS[suffix](path := tmp_path / f"a.{suffix}", side)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            read_light_field(path)
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


def test_too_many_images_or_views_are_rejected(tmp_path):
    with pytest.raises(InputError, match="limit of 256 photos"):
        load_images([tmp_path / "absent.png"] * 257)
    with pytest.raises(InputError, match="limit of 65,536 views"):
        read_light_field(tmp_path, grid=(300, 300))
    with pytest.raises(InputError, match="limit of 16 GiB"):
        load_images([np.broadcast_to(np.uint8(0), (20_000, 20_000, 3))] * 20)


def test_limits_admit_realistic_inputs(tmp_path, monkeypatch):
    check_pixel_count("tiles", 17 * 1024, 17 * 1024)
    assert check_array_size("field", (17, 17, 1024, 1024, 3), np.float32) < MAX_BYTES
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)  # Pillow's own limit, which is lower, must not apply
    for suffix in ("png", "jpg"):
        write_image(tmp_path / f"a.{suffix}", VIEWS[0, 0])
    assert len(load_images(tmp_path).pixels) == 2


def make_file_case(save, name, read):
    def prepare(directory):
        save(directory / name)
        return directory / name, lambda: read(directory / name)

    return prepare


def make_project_case(write_project, name, **options):
    return lambda directory: (write_project(directory) / name, lambda: read_light_field(directory, **options))


def make_light_field_case(name, **options):
    return make_file_case(lambda path: write_light_field(LightField(VIEWS), path, **options), name, read_light_field)


FUZZ_CASES = {
    "rig": make_file_case(lambda path: path.write_bytes(VERSION_1.read_bytes()), "rig.json", read_rig),
    "parameters": make_file_case(lambda path: path.write_text(PARAMETERS), "parameters.cfg", read_benchmark_parameters),
    "poses": make_project_case(write_matrix_list, "4.json", intrinsics=INTRINSICS),
    "colmap images": make_project_case(write_colmap_model, "sparse/0/images.txt"),
    "colmap cameras": make_project_case(write_colmap_model, "sparse/0/cameras.txt"),
    "pfm": make_file_case(lambda path: write_image(path, VIEWS[0, 0, :2, :2]), "a.pfm", load_images),
    "pgm": make_file_case(lambda path: path.write_text("P2 2 2 1023 1 2 3 4"), "a.pgm", load_images),
    "jpeg": make_file_case(lambda path: write_image(path, VIEWS[0, 0]), "a.jpg", load_images),
    "png": make_light_field_case("a.png"),
    "tiff": make_light_field_case("a.tif", layout="views"),
    "npy": make_light_field_case("a.npy"),
    "npz": make_light_field_case("a.npz"),
}


def run_fuzzer(path, read, iteration_count, seed):
    original = path.read_bytes()
    rng = np.random.default_rng(seed)
    for _ in range(iteration_count):
        offset = rng.integers(min(len(original), 700))
        token = TOKENS[rng.integers(len(TOKENS))]
        replaced_length = rng.choice([len(token), 1, 4, len(original)])
        path.write_bytes(original[:offset] + token + original[offset + replaced_length :])
        try:
            read()
        except InputError as error:
            assert "\n" not in str(error)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file_type", FUZZ_CASES)
def test_randomly_corrupted_file_is_read_or_rejected(tmp_path, file_type):
    path, read = FUZZ_CASES[file_type](tmp_path)
    read()
    run_fuzzer(path, read, iteration_count=60, seed=0)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4), st.lists, max_leaves=8
)
POSES = {"type": "poses", "world_to_camera": [np.eye(4).tolist()] * 2, "intrinsics": [9, 9, 4, 4], "distortion": [0, 0]}


@settings(max_examples=150)
@given(st.sampled_from([*POSES, "version", "reference", "unit_mm"]), JSON_VALUES)
def test_arbitrary_rig_value_is_parsed_or_rejected(key, value):
    try:
        assert parse_geometry(POSES | {key: value}, "rig.json").world_to_camera.shape[1:] == (3, 4)
    except InputError as error:
        assert "rig.json" in str(error)


@settings(max_examples=150)
@given(st.sets(st.from_regex(r"v?-?[0-3]{1,2}([-_.]{1,2}[0-2]){0,2}", fullmatch=True), min_size=2, max_size=9))
def test_arbitrary_view_names_give_a_permutation_or_are_rejected(tmp_path_factory, stems):
    try:
        paths = select_view_files([tmp_path_factory.getbasetemp() / f"{stem}.png" for stem in sorted(stems)])
        assert sorted(infer_grid_from_names(paths, None).ravel()) == list(range(len(paths)))
    except InputError as error:
        assert ".png" in str(error)
