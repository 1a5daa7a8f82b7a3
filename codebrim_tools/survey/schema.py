"""The tables of survey.sqlite. `PRAGMA user_version` is the count of `MIGRATIONS` that a database has had."""

import sqlite3

# Append a tuple of statements for each change; never edit a released one. JSON columns hold `records` structs.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        "CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
        "CREATE TABLE models (id TEXT PRIMARY KEY, card TEXT NOT NULL)",
        """CREATE TABLE images (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            name TEXT NOT NULL,
            digest TEXT NOT NULL,
            model_id TEXT NOT NULL REFERENCES models,
            mm_per_pixel REAL,
            is_removed INTEGER NOT NULL DEFAULT 0,
            result TEXT NOT NULL
        )""",
        """CREATE TABLE findings (
            number INTEGER PRIMARY KEY,
            image_id INTEGER NOT NULL REFERENCES images,
            key TEXT NOT NULL,
            box TEXT NOT NULL,
            is_superseded INTEGER NOT NULL
        )""",
        "CREATE INDEX findings_by_image ON findings (image_id)",
        # Append-only. `kind` is decision, checked, scale, merge, match, elements or heading.
        # Of the rows with one key, the latest `time` holds; decisions and headings are merged field by field.
        """CREATE TABLE review_entries (
            id INTEGER PRIMARY KEY,
            kind TEXT NOT NULL,
            key TEXT NOT NULL,
            author TEXT NOT NULL,
            time REAL NOT NULL,
            content TEXT NOT NULL,
            UNIQUE (kind, key, content)
        )""",
        "CREATE INDEX entries_by_digest ON review_entries (kind, json_extract(content, '$.digest'))",
        "CREATE TABLE masks (id TEXT PRIMARY KEY, mask BLOB NOT NULL)",  # `StoredMask` as MessagePack
        "CREATE TABLE attachments (name TEXT PRIMARY KEY, content BLOB NOT NULL)",
        # Measurements and registrations, as MessagePack. They can be computed again.
        """CREATE TABLE derived_values (
            kind TEXT NOT NULL,
            key TEXT NOT NULL,
            value BLOB NOT NULL,
            PRIMARY KEY (kind, key)
        )""",
        "CREATE TABLE failures (name TEXT PRIMARY KEY, failure TEXT NOT NULL)",
        "CREATE TABLE result_cache (key TEXT PRIMARY KEY, result TEXT NOT NULL)",
        """CREATE TABLE generated_files (
            path TEXT NOT NULL,
            digest TEXT NOT NULL,
            byte_count INTEGER NOT NULL,
            PRIMARY KEY (path, digest)
        )""",
    ),
)


def get_schema_version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def upgrade_schema(connection: sqlite3.Connection) -> None:
    """Apply the pending migrations, within the caller's transaction."""
    for version in range(get_schema_version(connection), len(MIGRATIONS)):
        for statement in MIGRATIONS[version]:
            connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {version + 1}")
