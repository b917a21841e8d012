"""A module for a format of your own: images and labels in an SQLite database.

python examples/own_format.py
"""

import sqlite3
from contextlib import closing
from dataclasses import dataclass

import pyarrow as pa

from datamodules import DataModule
from datamodules.table import Embedded, Table, Values, unique_ids
from datamodules.tools import draw_demo


@dataclass(eq=False, repr=False)
class SqliteDataModule(DataModule):
    path: str

    def read(self):
        with closing(sqlite3.connect(self.path)) as database:
            rows = database.execute("SELECT name, image, label FROM samples ORDER BY name").fetchall()
        names, images, labels = zip(*rows, strict=True)
        columns = {
            "id": unique_ids(pa.array(names)),
            "image": Embedded(pa.array(images), self.path),
            "label": Values(pa.array(labels)),
        }
        return {"train": Table(columns)}


if __name__ == "__main__":
    rows = [(file.name, file.read_bytes(), file.parent.name) for file in draw_demo().glob("shapes/*/*.jpg")]
    with closing(sqlite3.connect("samples.db")) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS samples (name PRIMARY KEY, image, label)")
        database.executemany("REPLACE INTO samples VALUES (?, ?, ?)", rows)

    data = SqliteDataModule("samples.db", batch_size=8, image_size=64)
    print(data.classes, len(data.val_dataset), next(iter(data.train_dataloader()))["image"].shape)
