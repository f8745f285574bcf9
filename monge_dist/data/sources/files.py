"""A folder, a zip and a tar as sets of named files."""

import gzip
import io
import os
import posixpath
import re
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any, NamedTuple

from monge_dist.config.errors import MongeError
from monge_dist.data.ownership import RECORDS_NAME
from monge_dist.data.sources.unit import Tally, stamp
from monge_dist.data.storage import Location

TAR_EXTENSIONS = (".tar", ".tar.gz", ".tgz")
MOST_FILE_BYTES = 2**30
_RUN_FILES, _RUN_BYTES = 4096, 2**26
_MOST_PADDING = 2**20  # more zeros than this are a download that stopped
_MOST_LINKS_IN_A_ROW = 8
_GZIP, _OTHER_COMPRESSIONS = b"\x1f\x8b", (b"BZh", b"\xfd7zXZ")
_LITTER = re.compile(r"(^|/)(\._|(\.DS_Store|Thumbs\.db|desktop\.ini|__MACOSX|\.ipynb_checkpoints|\.git)(/|$))")
_NOT_REGULAR = "entry is a broken link, or no regular file"


class File(NamedTuple):
    name: str  # below its folder or archive
    size: int
    read: Callable[[], bytes]
    stamp: str = ""  # changes when its content does


def is_visible(name: str, skipped: Tally) -> bool:
    """Counts what is hidden, unless a file manager left it there."""
    if _LITTER.search(name) or name == RECORDS_NAME:
        return False
    if is_hidden := name.rpartition("/")[2].startswith("."):
        skipped["file or folder is hidden"] += 1
    return not is_hidden


def list_folder(folder: Location, skipped: Tally) -> tuple[dict[str, File], list[str]]:
    """Its own files, and its subfolders' names."""
    files, folders = {}, []
    for name, info in sorted(folder.entries().items()):
        if not is_visible(name, skipped):
            continue
        if info["type"] == "directory":
            folders.append(name)
        elif info["type"] == "file":
            files[name] = File(name, info["size"] or 0, partial(_read_from, folder, name), stamp(info))
        else:
            skipped[_NOT_REGULAR] += 1
    return files, folders


def _read_from(folder: Location, name: str) -> bytes:
    return (folder / name).read()


def list_zip(location: Location, skipped: Tally) -> dict[str, File]:
    """The zip stays open for as long as its files are kept."""

    def read(member: zipfile.ZipInfo) -> bytes:
        with _reading(location, "zip"), archive.open(member) as file:
            return file.read(member.file_size + 1)  # a bare read() would unpack whatever a false size hides

    files: dict[str, File] = {}
    with _reading(location, "zip"):
        archive = zipfile.ZipFile(location.path if location.is_local else location.open())
        for member in archive.infolist():
            name = _normal(member.filename.replace("\\", "/"))
            if member.filename.endswith(("/", "\\")) or not is_visible(name, skipped):
                continue
            if stat.S_ISLNK(member.external_attr >> 16):
                skipped[_NOT_REGULAR] += 1
            else:
                _add(files, File(name, member.file_size, partial(read, member), str(member.CRC)), location)
    return dict(sorted(files.items()))


def list_tar(
    tar: Location, sample_of: Callable[[str], str], skipped: Tally, streams: bool = False
) -> Iterator[tuple[dict[str, File], bool]]:
    """Runs of files that hold whole samples, each with whether it is the whole tar.

    A plain local tar is one run, and is read by position. Any other is read once, so a run is held in memory.
    """
    run: dict[str, File] = {}
    links: dict[str, str] = {}
    past: set[str] = set()  # the samples of earlier runs
    size, sample = 0, ""
    with _reading(tar, "tar"), io.BufferedReader(tar.open()) as file:  # type: ignore[type-var]
        is_stream = streams or not tar.is_local or file.peek(8).startswith((_GZIP, *_OTHER_COMPRESSIONS))
        for member, read in _members(file, tar, is_stream):
            if member.isdir() or not is_visible(name := _normal(member.name), skipped):
                continue
            if is_stream:
                previous, sample = sample, sample_of(name)
                is_full = len(run) >= _RUN_FILES or size > _RUN_BYTES
                if (is_full and sample != previous) or size > 2 * MOST_FILE_BYTES:
                    past.update(map(sample_of, [*run, *links]))
                    yield _linked(run, links, skipped), False
                    run, links, size = {}, {}, 0
                if sample in past:
                    raise MongeError(f"{tar} has the files of {sample!r} far apart; unpack it, and name the folder")
            if member.islnk() or member.issym():
                links[name] = _normal(posixpath.join(posixpath.dirname(name) * member.issym(), member.linkname))
            if name in links or read:
                _add(run, File(name, member.size, read or bytes), tar)
                size += member.size * (member.size <= MOST_FILE_BYTES)
            else:
                skipped[_NOT_REGULAR] += 1
        yield _linked(run, links, skipped), not past


def _members(file: Any, tar: Location, is_stream: bool) -> Iterator[tuple[tarfile.TarInfo, Callable | None]]:
    """tarfile takes a cut or a damaged header for the end, so what follows the last member is checked too."""
    stream: IO[bytes] | gzip.GzipFile = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
    with tarfile.open(fileobj=stream, mode="r|*" if is_stream else "r:") as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            if member.size < 0:
                raise tarfile.ReadError("a member has a negative size")
            if not member.isreg() or member.issparse():
                yield member, None
            elif is_stream and member.size <= MOST_FILE_BYTES and (content := archive.extractfile(member)):
                yield member, partial(bytes, content.read())
            else:
                yield member, partial(os.pread, -1 if is_stream else file.fileno(), member.size, member.offset_data)
        rest = archive.fileobj.read(_MOST_PADDING)
    if not 0 < len(rest) < _MOST_PADDING or rest.count(0) < len(rest):
        raise MongeError(f"{tar} is cut short or damaged: its last member is not followed by the end-of-archive mark")


def _linked(files: dict[str, File], links: dict[str, str], skipped: Tally) -> dict[str, File]:
    """A link leads to a file of the same run, or nowhere."""
    lost = set()
    for name, target in links.items():
        for _ in range(_MOST_LINKS_IN_A_ROW):
            target = links.get(target, target)
        if target in files and target not in links:
            files[name] = files[target]._replace(name=name)
        else:
            lost.add(name)
    skipped["link in a tar leads to no file that is at hand; unpack the tar"] += len(lost)
    return {name: file for name, file in files.items() if name not in lost} if lost else files


def _normal(name: str) -> str:
    return posixpath.normpath(name).lstrip("/")


def _add(files: dict[str, File], file: File, archive: Location) -> None:
    if files.setdefault(file.name, file) is not file:
        raise MongeError(f"{archive} holds {file.name!r} twice, so its samples cannot be told apart")


@contextmanager
def _reading(archive: Location, kind: str) -> Iterator[None]:
    try:
        yield
    except MongeError:
        raise
    except Exception as error:  # each kind of compression has its own, and a damaged size can ask for any memory
        cause = (str(error) or type(error).__name__).splitlines()[0]
        raise MongeError(f"{archive} is not a readable {kind}: {cause[:200]}") from error
