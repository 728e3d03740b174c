"""A store for dlio in one file. `sqlite://NAME/PREFIX` keeps objects in the database NAME.db of the working folder."""

import sqlite3
import time
from contextlib import closing

from dlio.plugins import Backend, Stat

TABLE = "CREATE TABLE IF NOT EXISTS objects (key TEXT PRIMARY KEY, written REAL, data BLOB)"


def stat_of(size, written):
    return Stat(size, tag=repr(written), modified=written)


class Sqlite(Backend):
    """Each call has a connection of its own, since dlio calls from many threads."""

    def query(self, statement, *values):
        try:
            with closing(sqlite3.connect(f"{self.bucket.name}.db", timeout=60)) as database, database:
                database.execute(TABLE)
                return database.execute(statement, values).fetchall()
        except sqlite3.IntegrityError:
            raise FileExistsError from None
        except sqlite3.Error as error:
            raise OSError(str(error)) from None

    def stat(self, key):
        return self.read(key, 0, memoryview(bytearray()))

    def list(self, prefix):
        rows = self.query("SELECT key, length(data), written FROM objects WHERE instr(key, ?) = 1", prefix)
        return [(key, stat_of(size, written)) for key, size, written in rows]

    def read(self, key, offset, out):
        statement = "SELECT substr(data, ?, ?), length(data), written FROM objects WHERE key = ?"
        for data, size, written in self.query(statement, offset + 1, len(out), key):
            if data:
                out[: len(data)] = data
            return stat_of(size, written)
        raise FileNotFoundError(key)

    def put(self, key, data):
        self.query("REPLACE INTO objects VALUES (?, ?, ?)", key, time.time(), data)

    def create(self, key, data):
        self.query("INSERT INTO objects VALUES (?, ?, ?)", key, time.time(), data)

    def delete(self, key):
        self.query("DELETE FROM objects WHERE key = ?", key)
