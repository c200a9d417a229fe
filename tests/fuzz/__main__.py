"""The long run of random graphs. See docs/testing.md."""

import argparse
import os
import sys
import tempfile

from tests.fuzz import campaign
from tests.fuzz.graphs import Recipe


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz")
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=6, help="the most rules in one graph")
    parser.add_argument(
        "--replay", nargs="+", type=Recipe.parse, metavar="RECIPE", help="shrink and show failures"
    )
    parser.add_argument("--cuda", action="store_true", help="also compare the emulated GPU")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="graphkit-fuzz-") as cache:
        os.environ["GRAPHKIT_CACHE_DIR"] = cache
        os.environ["FUZZ_CUDA"] = "1" * options.cuda
        if options.replay:
            return sum(map(campaign.explain, options.replay))
        return campaign.run(campaign.recipes(options.count, options.seed, options.steps))


if __name__ == "__main__":
    sys.exit(1 if main() else 0)
