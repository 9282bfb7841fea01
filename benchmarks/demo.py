"""The demo's time from start to exit, its result, and whether a seed repeats."""

import argparse
import tempfile
import time
from pathlib import Path

from running import run_fedgant


def run_demo(seed):
    with tempfile.TemporaryDirectory() as out:
        start = time.monotonic()
        report = run_fedgant(Path(out), {"seed": seed})
        seconds = time.monotonic() - start
        return seconds, report, Path(out, "model.safetensors").read_bytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 3, 4, 5])
    for seed in parser.parse_args().seeds:
        seconds, report, model = run_demo(seed)
        seconds_again, report_again, model_again = run_demo(seed)
        repeats = model == model_again and report["clients"] == report_again["clients"]
        shares = " ".join(f"{client['share']:.1%}" for client in report["clients"])
        print(
            f"seed {seed}: {seconds:.0f} s and {seconds_again:.0f} s, "
            f"accuracy {report['rounds'][-1]['accuracy']:.1%}, shares {shares}, "
            f"{'identical' if repeats else 'DIFFERENT'} the second time",
            flush=True,
        )


if __name__ == "__main__":
    main()
