"""Audio, as mono samples."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import soundfile
import soxr
from PIL import Image

from ..errors import InputError
from ..model.media_files import MediaSource, name_of, open_file

MAX_AUDIO_SECONDS = 2 * 3600
# Past 48 kHz stereo the limit on length shrinks in proportion, so that it bounds the memory too.
_USUAL_SAMPLES_PER_SECOND = 2 * 48_000
# libsndfile would also play a MATLAB file, and takes the mark that opens UTF-16 text for MPEG layer I.
_FORMATS = ("WAV", "WAVEX", "RF64", "W64", "FLAC", "MP3", "OGG", "AIFF", "CAF", "AU", "NIST")
_UTF_16_MARK = b"\xff\xfe"


def load_audio(source: MediaSource, sampling_rate: int) -> np.ndarray:
    """Decode a clip to mono float32 samples at `sampling_rate`."""
    samples, source_rate = read_audio(source)
    return soxr.resample(samples, source_rate, sampling_rate)


def read_audio(source: MediaSource) -> tuple[np.ndarray, int]:
    """Mono float32 samples, and their rate."""
    if isinstance(source, Image.Image | np.ndarray) or (isinstance(source, dict) and "array" in source):
        samples, sampling_rate = _from_array(source)
    else:
        with open_sound(source) as sound:
            _check_length(source, sound.frames * sound.channels, sound.samplerate * sound.channels)
            # In one call: soundfile seeks between reads, which garbles an MP3.
            samples, sampling_rate = sound.read(sound.frames, dtype="float32"), sound.samplerate
        samples = samples if samples.ndim == 1 else samples.mean(axis=1)
    if not samples.size:
        raise InputError(f"{name_of(source)} holds no sound.")
    if not np.isfinite(samples).all():
        raise InputError(f"{name_of(source)} holds audio samples that are not numbers.")
    return samples, sampling_rate


def without_tags(source: MediaSource) -> bytes:
    """The clip's samples in a new file, since tags may name a person, a device or a place. Channels stay apart."""
    with open_sound(source) as sound:
        is_float = sound.subtype in ("FLOAT", "DOUBLE")
        if sound.subtype.startswith("PCM") or is_float:
            format, subtype = sound.format, sound.subtype
        else:  # Encoding a lossy clip again would change its sound.
            format, subtype = "FLAC", "PCM_16"
        samples = sound.read(sound.frames, dtype="int32" if sound.subtype.startswith("PCM") else "float32")
        samples = samples.clip(-1, 1) if samples.dtype.kind == "f" and not is_float else samples
        soundfile.write(file := io.BytesIO(), samples, sound.samplerate, subtype, format=format)
    return file.getvalue()


@contextlib.contextmanager
def open_sound(source: MediaSource) -> Iterator[soundfile.SoundFile]:
    """The clip, not yet decoded. Within the block, a decoder's error is a `ValueError` that names it."""
    not_audio = f"{name_of(source)} cannot be read as audio, such as WAV, FLAC, MP3 or Ogg"
    with open_file(source) as file:
        if file.read(2) == _UTF_16_MARK:
            raise InputError(f"{not_audio}.")
        file.seek(0)
        try:
            with soundfile.SoundFile(file) as sound:
                if sound.format not in _FORMATS:
                    raise InputError(f"{not_audio}.")
                yield sound
        except soundfile.LibsndfileError as error:
            raise InputError(f"{not_audio}: {error.error_string}") from error
        except TypeError as error:  # For a file named *.raw, soundfile asks for the rate.
            raise InputError(f"{not_audio}.") from error


def _from_array(source: Any) -> tuple[np.ndarray, int]:
    sampling_rate = source.get("sampling_rate") if isinstance(source, dict) else None
    if not isinstance(sampling_rate, int | float | np.integer) or not 1 <= sampling_rate < 2**31:
        raise InputError('Decoded audio needs its rate: give {"array": samples, "sampling_rate": rate}.')
    samples = np.asarray(source["array"])
    if samples.dtype in (np.int16, np.int32):  # As `scipy.io.wavfile` reads them.
        samples = samples / np.float32(-np.iinfo(samples.dtype).min)
    if samples.dtype.kind != "f" or samples.ndim not in (1, 2):
        raise InputError("Decoded audio must be one or more channels of floats, or of 16- or 32-bit integers.")
    _check_length(source, max(samples.shape), float(sampling_rate))
    # Libraries disagree on whether channels come first, but there are always fewer channels than samples.
    if samples.ndim == 2 and samples.size:
        samples = samples.mean(axis=int(np.argmin(samples.shape)))
    return samples.astype(np.float32, copy=False), round(sampling_rate)


def _check_length(source: MediaSource, samples: int, samples_per_second: float) -> None:
    limit = MAX_AUDIO_SECONDS * min(1, _USUAL_SAMPLES_PER_SECOND / samples_per_second)
    if samples > limit * samples_per_second:
        raise InputError(f"{name_of(source)} is over the limit of {limit / 60:.0f} minutes of audio. Split it.")
