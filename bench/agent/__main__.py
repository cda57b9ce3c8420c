"""python -m bench.agent [PART...]: a voice agent on SmolLM2-1.7B."""

import argparse
from contextlib import ExitStack

from bench.agent import calls, delay, interjections, libraries
from bench.agent.business import NAMES, load_business
from bench.servers import ray_omni

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
#: The cache has room for the two prompts of each of six conversations.
SETTINGS = ("stages.thinker.quantization=int8", "stages.thinker.kv_cache_tokens=12288")
PARTS = ("calls", "delay", "interjections", "libraries", "remote")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.agent", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: calls)")
    parser.add_argument("--url", help="a server that is already running, in place of one that is started here")
    parser.add_argument("--businesses", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print every turn, and not only the faulty ones")
    options = parser.parse_args()
    parts = options.parts or ["calls"]
    if unknown := set(parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()}")
    with ExitStack() as stack:
        url = options.url or stack.enter_context(ray_omni(MODEL, *SETTINGS)).url
        if "calls" in parts:
            for name in options.businesses:
                calls.report(url, name, load_business(name), options.seed, options.verbose)
        if "delay" in parts:
            delay.report(url, load_business("dentist"))
        if "interjections" in parts:
            interjections.report(url)
        if "libraries" in parts:
            libraries.report(url, "Own thinker")
        if "remote" in parts:
            # The first server is the endpoint, since it speaks OpenAI's API and its model calls tools.
            with ray_omni("gpt-4o", f"stages.thinker.base_url={url}/v1") as front:
                libraries.report(front.url, "Remote thinker")


if __name__ == "__main__":
    main()
