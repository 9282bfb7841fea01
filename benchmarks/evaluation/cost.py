"""The CPU time and the bytes that the sums take, from a small site up to past their limits."""

import time

import torch

from fedgant.common.evaluation.metrics import metrics_of
from fedgant.common.evaluation.sums import Sums

SIZES = ((200, 2), (100_000, 2), (10_000, 10), (50_000, 100), (5_000, 1000), (100_000, 1000))


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def main():
    torch.manual_seed(0)
    print("| Images | Classes | At the site | Sent | At the coordinator | In the report |")
    print("|---|---|---|---|---|---|")
    for images, classes in SIZES:
        labels, logits = torch.randint(classes, (images,)), torch.randn(images, classes)
        logits[torch.arange(images), labels] += 2
        sums, making = timed(Sums.of, logits, labels, torch.arange(images) // 4)
        content, encoding = timed(sums.encode)
        decoded, decoding = timed(Sums.decode, content, classes, False)
        metrics, reading = timed(metrics_of, decoded)
        sent, reported = len(content) / 1e3, len(metrics.model_dump_json()) / 1e3
        print(
            f"| {images:,} | {classes:,} | {making + encoding:.2f} s | {sent:,.0f} kB "
            f"| {decoding + reading:.2f} s | {reported:.0f} kB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
