"""Opening a survey directory: its lock, its database, and any pending migration."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from msgspec.structs import replace

from codebrim_tools.storage.output_directory import lock_output_directory
from codebrim_tools.survey.json_import import JOURNAL_FILE, RECORD_FILE, import_json_files
from codebrim_tools.survey.records import Source
from codebrim_tools.survey.schema import MIGRATIONS, get_schema_version, upgrade_schema
from codebrim_tools.survey.sources import decode_path, encode_path, encode_root, resolve_root
from codebrim_tools.survey.store import DATABASE, SurveyStore
from codebrim_tools.system.errors import CodebrimError


def _update_sources(store: SurveyStore) -> None:
    """If the survey directory has moved and its originals have not, make their relative paths valid again."""
    location = encode_path(store.directory.resolve())
    previous_location = store.get_setting("location", location)
    store.set_setting("location", location)
    if previous_location == location:
        return

    def rebase_source(source: Source) -> Source:
        previous_root = resolve_root(source, Path(decode_path(previous_location)))
        if resolve_root(source, store.directory).exists() or not previous_root.exists():
            return source
        return encode_root(previous_root, store.directory), source[1]

    images = [(image, rebase_source(image.result.source)) for image in store.list_images()]
    store.save_images([image._replace(result=replace(image.result, source=source)) for image, source in images])
    store.replace_failures(replace(failure, source=rebase_source(failure.source)) for failure in store.list_failures())


@contextmanager
def connect_store(directory: Path) -> Iterator[SurveyStore]:
    """The store of a survey that `open_store` has opened before, without its lock: it may write no other file."""
    uri = f"{(directory / DATABASE).resolve().as_uri()}?mode=rw"
    with closing(sqlite3.connect(uri, uri=True, isolation_level=None)) as connection:
        yield SurveyStore(directory, connection)


@contextmanager
def open_store(directory: Path, create: bool = False) -> Iterator[SurveyStore]:
    """Lock `directory` and yield its store. Without `create`, `detect` must have written a survey there."""
    path, has_record = directory / DATABASE, (directory / RECORD_FILE).is_file()
    no_survey_error = CodebrimError(f"{directory}: is not the --out of `codebrim detect`; give that directory first")
    if not (create or has_record or path.is_file()):
        raise no_survey_error
    try:
        with lock_output_directory(directory), closing(sqlite3.connect(path, isolation_level=None)) as connection:
            store, version = SurveyStore(directory, connection), get_schema_version(connection)
            if version > len(MIGRATIONS):
                raise CodebrimError(f"{path}: schema version {version} is unknown; upgrade codebrim-tools")
            with store.transaction():
                upgrade_schema(connection)
                if not version and has_record:
                    import_json_files(store)
                elif not version:
                    store.set_setting("id", os.urandom(8).hex())
                _update_sources(store)
            (directory / JOURNAL_FILE).unlink(missing_ok=True)
            if not (create or store.get_setting("model_id")):
                raise no_survey_error
            yield store
    except sqlite3.OperationalError as error:
        raise CodebrimError(f"{path}: {error}; check the free space and permissions of its directory") from error
    except sqlite3.DatabaseError as error:
        fix = f"restore it from a copy, or move it away to rebuild it from {RECORD_FILE}"
        raise CodebrimError(f"{path}: damaged ({error}); {fix}") from error
