"""Writing a survey's derived files. Their digests are stored, to detect a user's edits."""

import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from enum import Enum, auto
from itertools import count, islice
from pathlib import Path, PurePosixPath

from codebrim_tools.imaging.image_io import read_image
from codebrim_tools.storage.files import compute_digest, write_file
from codebrim_tools.storage.sources import FileRef
from codebrim_tools.survey.store import SurveyStore
from codebrim_tools.system.errors import UnreadableImageError, format_name_list
from codebrim_tools.system.logging import logger

BACKUP_DIRECTORY = "backup"  # edited top-level files and damaged images, moved here before they are replaced
UPDATED_DIRECTORY = "updated"  # the current version of each edited file that stays at its path
_CHUNK_SIZE = 32  # files for each transaction

FileContents = Iterable[tuple[str, str | bytes]]  # (path, content)


class FileState(Enum):
    MISSING = auto()
    INTACT = auto()
    EDITED = auto()  # or created by the user
    DAMAGED = auto()


def _encode_content(content: str | bytes) -> bytes:
    return content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content


class GeneratedFiles:
    """Paths are `/`-separated and relative to the survey directory."""

    def __init__(self, store: SurveyStore) -> None:
        self.store, self.directory = store, store.directory
        self._versions: dict[str, dict[str, int]] = defaultdict(dict)  # path -> digest -> byte count
        for path, content_digest, byte_count in store.connection.execute("SELECT * FROM generated_files"):
            self._versions[path][content_digest] = byte_count

    def list_paths(self, prefix: str) -> list[str]:
        return [path for path in self._versions if path.startswith(prefix)]

    def is_decodable(self, path: str) -> bool:
        try:
            read_image(FileRef.from_path(self.directory / path), 64)
        except UnreadableImageError:
            return False
        return True

    def get_state(self, path: str) -> FileState:
        """A changed JPEG is damaged if it does not decode or has kept its exact length; an editor does neither."""
        if not (self.directory / path).is_file():
            return FileState.MISSING
        content, versions = (self.directory / path).read_bytes(), self._versions.get(path, {})
        if compute_digest(content) in versions:
            return FileState.INTACT
        if versions and path.endswith(".jpg") and (len(content) in versions.values() or not self.is_decodable(path)):
            return FileState.DAMAGED
        return FileState.EDITED

    def is_usable(self, path: str) -> bool:
        return self.get_state(path) in (FileState.INTACT, FileState.EDITED)

    def register(self, path: str, content: str | bytes) -> None:
        """Store `content` as a generated version of `path`, without writing the file."""
        content = _encode_content(content)
        row = path, compute_digest(content), len(content)
        self.store.connection.execute("REPLACE INTO generated_files VALUES (?, ?, ?)", row)
        self._versions[path][row[1]] = row[2]

    def _unregister(self, path: str) -> None:
        self.store.connection.execute("DELETE FROM generated_files WHERE path = ?", (path,))
        self._versions.pop(path, None)

    def move_to_backup(self, path: str, source: Path | None = None) -> None:
        """`source` is the file, if it is not at `path` in the survey directory."""
        source, target = source or self.directory / path, self.directory / BACKUP_DIRECTORY / path
        if source.stat().st_size:
            candidates = (target.with_stem(f"{target.stem}.{index}") for index in count(1))
            target = next(candidate for candidate in candidates if not candidate.exists())
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(source, target)
            logger.warning("%s is edited, damaged or from an older release; moved it to %s", source, target)

    def write_files(self, files: FileContents) -> set[str]:
        """Write `files`, and return every path that they occupy. No edited file is lost.

        An edited top-level file moves to backup/, since tables and the report must be current. An edited file in a
        subdirectory stays, and a newer generated version goes to updated/.
        """
        paths, redirected, iterator = set(), [], iter(files)
        while chunk := [(path, _encode_content(content)) for path, content in islice(iterator, _CHUNK_SIZE)]:
            pending = []
            for path, content in chunk:
                paths.add(path)
                state = self.get_state(path)
                is_equal = state != FileState.MISSING and (self.directory / path).read_bytes() == content
                if state == FileState.EDITED and "/" in path and not is_equal:
                    if compute_digest(content) in self._versions.get(path, {}):
                        continue
                    redirected.append(path)
                    path = f"{UPDATED_DIRECTORY}/{path}"
                    paths.add(path)
                    state = self.get_state(path)
                if state in (FileState.EDITED, FileState.DAMAGED) and not is_equal:
                    self.move_to_backup(path)
                pending.append((path, content, is_equal))
            with self.store.transaction():  # first, so that after a kill both the old and the new version are known
                for path, content, _ in pending:
                    self.register(path, content)
            for path, content, is_equal in pending:
                if not is_equal:
                    write_file(self.directory / path, content)
            if outdated := [(path, content) for path, content, _ in pending if len(self._versions[path]) > 1]:
                with self.store.transaction():
                    for path, content in outdated:
                        self._unregister(path)
                        self.register(path, content)
        if redirected:
            names, directory = format_name_list(redirected), self.directory / UPDATED_DIRECTORY
            logger.warning("Kept your edits of %s; the current versions are in %s", names, directory)
        return paths

    def delete_stale_files(self, prefixes: tuple[str, ...], current_paths: Collection[str]) -> None:
        """Delete the generated files under `prefixes` that are neither in `current_paths` nor edited."""
        prefixes += tuple(f"{UPDATED_DIRECTORY}/{prefix}" for prefix in prefixes)
        stale_paths = [path for path in self._versions if path.startswith(prefixes) and path not in current_paths]
        with self.store.transaction():
            for path in stale_paths:
                state = self.get_state(path)
                if state == FileState.EDITED and "/" in path:
                    continue
                if state in (FileState.EDITED, FileState.DAMAGED):
                    self.move_to_backup(path)
                (self.directory / path).unlink(missing_ok=True)
                self._unregister(path)
                with suppress(OSError):  # the first parent that is not empty ends the loop
                    for parent in PurePosixPath(path).parents[:-1]:
                        (self.directory / parent).rmdir()

    def delete_partial_files(self) -> None:
        """Delete the temporary files that a killed `write_file` left in the subdirectories."""
        for name in ("pictures", "annotated", "masks", "prelabels", "reviewed", UPDATED_DIRECTORY):
            for path in list((self.directory / name).rglob(".*.????????.partial")):
                path.unlink()
