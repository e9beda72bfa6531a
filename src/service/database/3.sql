-- From version 2 to version 3.

ALTER TABLE jobs ADD COLUMN max_attempts INTEGER NOT NULL DEFAULT 32;

-- Lets a cluster tell one host's state from another's, wherever the folder has been copied to.
CREATE TABLE identity (id TEXT NOT NULL) STRICT;
INSERT INTO identity VALUES (hex(randomblob(16)));

PRAGMA user_version = 3;
