"""A Ray Data job that reads each row of a CSV file aloud, into a WAV file of its own.

    pip install "ray[data]"
    ray-omni serve
    python examples/ray_data_speech.py examples/lines.csv speech/

The file has the columns `name`, `text` and, if you like, `voice`.
"""

import argparse
import asyncio
import sys
from pathlib import Path
from urllib.parse import quote

import pyarrow
import pyarrow.csv
import ray

from ray_omni import BadRequest, Request
from ray_omni.client import Client


class Speak:
    """Only a caller, so it needs no CPU of its own. The service batches the rows that are in flight."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.client = folder, Client()

    async def __call__(self, row: dict) -> dict:
        try:
            reply = await self.client.generate_async(Request(say=row["text"], speak=True, voice=row.get("voice")))
        except BadRequest as error:
            return {"name": row["name"], "seconds": 0.0, "error": str(error)}
        if reply.audio is None:
            return {"name": row["name"], "seconds": 0.0, "error": "The text has no words."}
        # Quoted, so that a name with a slash stays in the folder.
        await asyncio.to_thread(reply.audio.save, self.folder / f"{quote(row['name'], safe=' ')}.wav")
        return {"name": row["name"], "seconds": reply.audio.seconds, "error": ""}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("csv", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--port", type=int, default=8000, help="of `ray-omni serve`")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    as_text = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(["name", "text", "voice"], pyarrow.string()))
    table = pyarrow.csv.read_csv(options.csv, convert_options=as_text)

    Client.attach(options.port)  # On a cluster of your own, call ray.init() here.
    spoken = ray.data.from_arrow(table).map(
        Speak,
        fn_constructor_args=[options.folder.absolute()],
        compute=ray.data.ActorPoolStrategy(size=1),
        num_cpus=0,
    )
    failed = False
    for row in spoken.iter_rows():
        print(f"{row['name']}: {row['error'] or format(row['seconds'], '.1f') + ' s'}")
        failed |= bool(row["error"])
    sys.exit(failed)


if __name__ == "__main__":
    main()
