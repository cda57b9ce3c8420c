"""Show each stage's replicas."""

import argparse
from typing import Any

import httpx

from ray_omni.cli.remote import add_url, checked, headers

_HEADINGS = ["STAGE", "PID", "NODE", "DEVICE", "IN FLIGHT", "RUNNABLE", "KV BLOCKS"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url(parser)


def run(options: argparse.Namespace) -> None:
    status = checked(httpx.get(f"{options.url}/v1/status", headers=headers(), timeout=30)).json()
    rows = [_HEADINGS]
    notes = []
    for name, stage in status["stages"].items():
        if not stage["replicas"]:
            rows.append([name, "down", "-", "-", "-", "-", "-"])
        for replica in stage["replicas"]:
            rows.append([name, *_cells(replica)])
            for what, why in replica.get("fallbacks", {}).items():
                notes.append(f"{name} {replica['pid']} runs without the {what}: {why!r}")

    print(status["model"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    for note in notes:
        print(note)


def _cells(replica: dict[str, Any]) -> list[str]:
    blocks = f"{replica['kv_blocks_used']}/{replica['kv_blocks_total']}" if "kv_blocks_total" in replica else "-"
    values = [replica["pid"], replica["node"][:8], replica["device"], replica["in_flight"], replica["runnable"], blocks]
    return [str(value) for value in values]
