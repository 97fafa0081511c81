"""
What it takes to refuse a file past each limit, and to read the largest that users bring. The files are synthetic.

    python benchmarks/media_limits.py

Each refusal runs in a process that may take only 100 MB more than its imports did. Linux only.
"""

import resource
import struct
import tempfile
import zlib
from pathlib import Path

import numpy as np
import psutil
import soundfile
from measuring import Measurement, in_own_process, measured, print_setting
from PIL import ExifTags, Image

from transformers_vilamr import ViLaMRImageProcessor, media

HEADROOM_BYTES = 100_000_000


def write_png(path: Path, width: int, height: int) -> None:
    """A whole, black, one-bit image, which is small on disk."""

    def chunk(content: bytes) -> bytes:
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress(bytes((1 + (width + 7) // 8) * height), 1)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(pixels) + chunk(b"IEND"))


def write_silence(path: Path, seconds: int, rate: int) -> None:
    with soundfile.SoundFile(path, "w", rate, channels=1, compression_level=0) as file:
        for _ in range(seconds):
            file.write(np.zeros(rate, dtype=np.int16))


def write_zeros(path: Path, size: int) -> None:
    with path.open("wb") as file:
        file.truncate(size)


def write_phone_photo(path: Path, width: int, height: int) -> None:
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    noise = Image.effect_noise((width // 8, height // 8), 64).convert("RGB")
    noise.resize((width, height), Image.Resampling.NEAREST).save(path, exif=exif)


def read(path: Path, is_capped: bool) -> Measurement:
    processor, memory = ViLaMRImageProcessor(), psutil.Process().memory_info()
    if is_capped:
        resource.setrlimit(resource.RLIMIT_AS, (memory.vms + HEADROOM_BYTES, resource.RLIM_INFINITY))
    with measured() as measurement:
        try:
            media.load_audio(path, 16_000) if path.suffix == ".flac" else processor(path)
            measurement.result = "read"
        except ValueError as error:
            measurement.result = str(error).replace(f"'{path}' ", "")
    measurement.peak_gb = max(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - memory.rss, 0) / 1e9
    return measurement


CASES = [
    ("PNG of 251 megapixels", ".png", write_png, (15_850, 15_850), True),
    ("PNG of 1,600 megapixels", ".png", write_png, (40_000, 40_000), True),
    ("PNG of 1 x 10,000,000", ".png", write_png, (1, 10_000_000), True),
    ("FLAC of 2 hours and 1 second", ".flac", write_silence, (7201, 8000), True),
    ("File of 50 GB", ".jpg", write_zeros, (50 * 10**9,), True),
    ("File of 1.9 GB that is no image", ".jpg", write_zeros, (19 * 10**8,), True),
    ("JPEG of 12 megapixels, on its side", ".jpg", write_phone_photo, (4032, 3024), False),
    ("JPEG of 200 megapixels, on its side", ".jpg", write_phone_photo, (16_320, 12_240), False),
    ("FLAC of 2 hours at 48 kHz", ".flac", write_silence, (7200, 48_000), False),
]


def main() -> None:
    print_setting()
    print("| Input | Seconds | Added memory (GB) | Outcome |\n|---|---|---|---|")
    for name, suffix, write, arguments, is_capped in CASES:
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, f"input{suffix}"), *arguments)
            measurement = in_own_process(read, path, is_capped)
        print(f"| {name} | {measurement.seconds:.3f} | {measurement.peak_gb:.2f} | {measurement.result} |")


if __name__ == "__main__":
    main()
