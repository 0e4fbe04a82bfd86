"""Write SQL for a question. Two queries agree when running them gives the same rows.

python examples/text_to_sql.py http://localhost:8000/v1 MODEL
"""

import asyncio
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path

from asyncstop import Controller
from asyncstop.answers import Regex
from asyncstop.backends import OpenAICompatible

SCHEMA = "CREATE TABLE orders (id INTEGER PRIMARY KEY, city TEXT, total REAL)"
ORDERS = [(1, "Oslo", 30), (2, "Lima", 12), (3, "Oslo", 5), (4, "Pune", 41)]
READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION}
MAX_SECONDS, MAX_ROWS, MAX_VALUE_BYTES = 2, 10_000, 100_000


def run_query(database, query):
    """The query's rows in any order, or None, which loses its vote. A model wrote it: read only."""
    deadline = time.monotonic() + MAX_SECONDS
    with closing(sqlite3.connect(f"{database.resolve().as_uri()}?mode=ro", uri=True)) as connection:
        connection.set_authorizer(
            lambda action, *_: 0 if action in READING else sqlite3.SQLITE_DENY
        )
        connection.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
        try:
            cursor = connection.execute(query)
            rows = cursor.fetchmany(MAX_ROWS + 1)
        except sqlite3.Error:
            return None
    return Counter(rows) if cursor.description and len(rows) <= MAX_ROWS else None


async def write_sql(llm, database, question):
    prompt = f"{SCHEMA}\n\n{question}\nGive one SQLite query in a ```sql block."
    return await Controller(
        llm.chat(prompt),
        extract=Regex(r"(?s)```sql\s(.*?)```"),
        key=partial(asyncio.to_thread, run_query, database),
    ).run()


def create(database):
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute(SCHEMA)
        connection.executemany("INSERT INTO orders VALUES (?, ?, ?)", ORDERS)


async def main(base_url, model):
    with tempfile.TemporaryDirectory() as folder:
        create(database := Path(folder, "shop.db"))
        async with OpenAICompatible(base_url, model=model) as llm:
            result = await write_sql(llm, database, "Which cities have spent more than 20 in all?")
    print(f"{result.answer!r}, with {result.agreement:.0%} agreement", result.detail)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
