"""A published data set: finding its files, on the Hub or in a local copy, and reading them into records."""

import collections
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import datasets
import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError, RepositoryNotFoundError

from ...errors import InputError
from ..loading import load_examples
from ..record import BROKEN_ANSWER
from ..tables import HUB_ID
from ..tables.table import plain_name
from .cells import has_broken_answer
from .rows import Excluded, Fields, RawRow, Reader, ReleaseFile

Location = str | os.PathLike[str]
# With more such rows, the copy is not laid out as the reader thinks, and its other answers are misread too.
_MOST_BROKEN_SHARE = 0.02


@dataclasses.dataclass(frozen=True, kw_only=True)
class Release:
    """
    Args:
        name: What users type, and each record's `source`.
        title: Its name in print.
        licence: As far as its publishers state one.
        read: Turns a raw row into a record's fields.
        site: Where its publishers offer it, if that is not its page on the Hub.
        hub_id: Where it is loaded from by default, if it is on the Hub.
        configs: The Hub's configs that make it up, in a repository that has configs.
        splits: The Hub's splits that make it up.
        files: Its publishers' own files, as glob patterns from the top of their repository. The first match wins.
        hub_media: A pattern for the media that the Hub holds as plain files.
        media_folder: The subfolder that its paths start in, if the media root has one of that name.
    """

    name: str
    title: str
    licence: str
    read: Reader
    site: str = ""
    hub_id: str | None = None
    configs: tuple[str, ...] = ()
    splits: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    hub_media: str | None = None
    media_folder: str = ""

    @property
    def home(self) -> str:
        return self.site or f"huggingface.co/datasets/{self.hub_id}"


def find_release[AnyRelease: Release](name: object, releases: Mapping[str, AnyRelease]) -> AnyRelease | None:
    """By its name, in any case and with any punctuation, so that "MMMU-Pro" finds `mmmu_pro`."""
    wanted = plain_name(name).replace("_", "") if isinstance(name, str) else None
    return next((release for key, release in releases.items() if key.replace("_", "") == wanted), None)


def load_release(
    release: Release,
    source: Location | None,
    media_root: Location | None,
    finish: Callable[[Fields], Fields] = lambda fields: fields,
    keeps_broken_rows: bool = True,
) -> tuple[datasets.Dataset, collections.Counter[str]]:
    """
    The records, and how many rows were left out for each reason.

    A row whose published answer is none of its options is left out, or else kept without an answer and with a tag.
    """
    tables = _find_tables(release, source, media_root)
    excluded: collections.Counter[str] = collections.Counter()

    def records() -> Iterator[Fields]:
        position, broken = -1, []
        for position, row in enumerate(row for table in tables for row in table.rows()):
            outcome = _read_row(release.read, row)
            for fields in outcome if isinstance(outcome, list) else [outcome]:
                if not isinstance(fields, Excluded) and has_broken_answer(fields):
                    broken.append(f"'{row.table.source}', row {row.position + 1}")
                    fields = fields | {"answer": None, "tags": fields.get("tags", {}) | {BROKEN_ANSWER: "yes"}}
                    fields = fields if keeps_broken_rows else Excluded("whose answer is none of its options")
                if isinstance(fields, Excluded):
                    excluded[fields.reason] += 1
                else:
                    yield finish({"id": position, "source": release.name} | fields)
        if broken and len(broken) > max(min(1, position), _MOST_BROKEN_SHARE * position):
            raise InputError(
                f"{broken[0]}: its answer is none of its options. That is so for {len(broken):,} of {position + 1:,} "
                "rows, too many for slips. Check that the answers count from 0, or use the publishers' own file."
            )
        if excluded and excluded.total() > position:
            raise InputError(f"'{tables[0].source}' has no row of {release.title}: {describe_excluded(excluded)}.")

    return load_examples(records()), excluded


def _read_row[Outcome](read: Callable[[RawRow], Outcome], row: RawRow) -> Outcome:
    """A reader's result, or an error that names the file and the row."""
    try:
        return read(row)
    except InputError as error:
        problem = str(error)
    except (ValueError, TypeError, AttributeError, LookupError) as error:
        problem = f"its values are not laid out as the publishers' are ({error})."
    raise InputError(f"'{row.table.source}', row {row.position + 1}: {problem}")


def describe_excluded(excluded: Mapping[str, int]) -> str:
    return "left out " + ", ".join(f"{count:,} {reason}" for reason, count in excluded.items())


def tails(path: str) -> list[str]:
    """A path as seen from each of its folders, since a local copy may be any of them."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _find_tables(release: Release, source: Location | None, media_root: Location | None) -> list[ReleaseFile]:
    if (source := source or release.hub_id) is None:
        raise InputError(
            f"{release.title} is not on the Hub. Download it from {release.home}, and give its folder as the source."
        )
    if media_root is not None and not Path(media_root).expanduser().is_dir():
        raise FileNotFoundError(f"The media root '{media_root}' does not exist, or is not a folder.")

    def table(where: str | Path, folder: Path, config: str | None = None, split: str | None = None) -> ReleaseFile:
        root = Path(media_root or folder).expanduser().absolute()
        inner = root / release.media_folder
        return ReleaseFile(where, inner if inner.is_dir() else root, config, split)

    path = Path(source).expanduser()
    if path.is_file():
        return [table(path, path.parent)]
    if (path / datasets.config.DATASET_STATE_JSON_FILENAME).is_file():
        return [table(path, path)]
    if (path / datasets.config.DATASETDICT_JSON_FILENAME).is_file():
        return [table(path, path, split=split) for split in release.splits or [None]]

    folder = path if path.is_dir() else _download(release, os.fspath(source))
    for patterns in _layouts(release):
        if files := [file for pattern in patterns for file in sorted(folder.glob(pattern))]:
            return [table(file, file.parent) for file in files]
    if path.is_dir() or not release.splits:
        expected = [*release.files, *(f"{split}-*.parquet" for split in release.splits)]
        raise FileNotFoundError(f"'{source}' has no file of {release.title}, such as {' or '.join(expected)}.")
    # A repository may name its files freely, and say in its card which split each is.
    configs = release.configs or [None]
    return [table(os.fspath(source), folder, config, split) for config in configs for split in release.splits]


def _layouts(release: Release) -> list[list[str]]:
    """The ways in which a copy may be laid out, each as patterns for the files that are read together."""
    shards = [f"{split}[-.]*parquet" for split in release.splits]
    on_the_hub = [[f"{config}/{shard}" for config in release.configs for shard in shards]]
    on_the_hub += [[f"data/{shard}" for shard in shards], shards]
    return on_the_hub + [[tail] for pattern in release.files for tail in tails(pattern)]


def _download(release: Release, hub_id: str) -> Path:
    """Only the files that are read: `datasets` would fetch every split, and MMMU's test split alone is gigabytes."""
    if not HUB_ID.fullmatch(hub_id):
        raise FileNotFoundError(f"'{hub_id}' does not exist. Give a file, a folder or a Hub id for {release.title}.")
    patterns = [pattern for layout in _layouts(release) for pattern in layout]
    patterns += [release.hub_media] if release.hub_media else []
    try:
        return Path(huggingface_hub.snapshot_download(hub_id, repo_type="dataset", allow_patterns=patterns))
    except (RepositoryNotFoundError, LocalEntryNotFoundError) as error:
        raise FileNotFoundError(
            f"'{hub_id}' is not a local path, and could not be fetched from the Hub. Check the name, the connection "
            f"and your login, or download {release.title} from {release.home} and give its folder as the source."
        ) from error
