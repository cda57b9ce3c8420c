"""Show each stage's replicas."""

import argparse

import httpx

from ray_omni.cli.remote import add_url, checked, headers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url(parser)


def run(options: argparse.Namespace) -> None:
    status = checked(httpx.get(f"{options.url}/v1/status", headers=headers(), timeout=30)).json()
    rows = [["STAGE", "PID", "NODE", "DEVICE", "IN FLIGHT", "RUNNABLE", "KV BLOCKS"]]
    for name, stage in status["stages"].items():
        for r in stage["replicas"]:
            blocks = f"{r['kv_blocks_used']}/{r['kv_blocks_total']}" if "kv_blocks_total" in r else "-"
            rows.append(
                [name, *map(str, (r["pid"], r["node"][:8], r["device"], r["in_flight"], r["runnable"])), blocks]
            )
        if not stage["replicas"]:
            rows.append([name, "down", *"-----"])
    print(status["model"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    for name, stage in status["stages"].items():
        for r in stage["replicas"]:
            for what, why in r.get("fallbacks", {}).items():
                print(f"{name} {r['pid']} runs without the {what}: {why!r}")
