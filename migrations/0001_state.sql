-- The schedule files of the last plan that loaded whole.
CREATE TABLE schedule_file (
    path TEXT PRIMARY KEY,
    text TEXT NOT NULL
) STRICT;

-- Lists are ids, each followed by a line feed, and their line numbers as little-endian 32-bit words.

-- The last good list of each rule that has a whitelist or an ids_query. `origin` says what it was read from and for.
CREATE TABLE last_list (
    rule   TEXT PRIMARY KEY,
    origin TEXT NOT NULL,
    digest INTEGER NOT NULL,
    ids    TEXT NOT NULL,
    lines  BLOB NOT NULL
) STRICT;

-- The versions of each fed list. The highest is in force.
CREATE TABLE feed (
    rule    TEXT NOT NULL,
    version INTEGER NOT NULL,
    file    TEXT NOT NULL,
    ids     TEXT NOT NULL,
    lines   BLOB NOT NULL,
    PRIMARY KEY (rule, version)
) STRICT;

-- Confirmations and staged values, as runs of the records that src/state/records.rs describes. Later ones win.
CREATE TABLE journal (
    sequence    INTEGER PRIMARY KEY,
    cache       TEXT NOT NULL,
    kind        TEXT NOT NULL CHECK (kind IN ('confirmed', 'staged')),
    key         TEXT NOT NULL,
    fingerprint INTEGER NOT NULL,
    records     BLOB NOT NULL
) STRICT;
CREATE INDEX journal_by_cache ON journal (cache, kind);

-- Small things, as JSON: pauses, holds, the hot set, each query's columns, windows' histories and dips.
CREATE TABLE fact (
    topic TEXT NOT NULL,
    name  TEXT NOT NULL,
    json  TEXT NOT NULL,
    PRIMARY KEY (topic, name)
) STRICT;
