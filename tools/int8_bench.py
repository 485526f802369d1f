"""Time granite-docling's trained tower on two tiles of real pictures, in floats and in each int8, on one thread."""

from argparse import ArgumentParser
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText

from tools.pictures import DOCLING, as_pixels
from vitops.cli.bench import machine, peers, report, results, subjects, tower
from vitops.cli.bench.jobs import Job
from vitops.cli.bench.workloads import TRAINED
from vitops.cli.options import DTYPES, ready_to_time
from vitops.cli.output import plain_console


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", action="append", choices=DTYPES, required=True)
    parser.add_argument("--peer", action="append", choices=peers.PEERS)
    parser.add_argument("--json", type=Path, required=True)
    arguments = parser.parse_args()
    device, console = ready_to_time(torch.device("cpu"), 1), plain_console()
    present, absent = peers.find(arguments.peer, device)
    run = results.Run(machine.describe(device), [])
    report.show_machine(console, run.machine, absent)
    for name in arguments.dtype:
        stock = AutoModelForImageTextToText.from_pretrained(DOCLING, dtype=DTYPES[name]).model.vision_model
        subject = subjects.of_tiles(stock, as_pixels(["page", "astronaut"], 512).to(stock.dtype))
        run.results.append(tower.race(Job("tower", TRAINED, name), subject, present, runs=9))
        report.show_result(console, run.machine, run.results[-1])
        results.save(run, arguments.json)


if __name__ == "__main__":
    main()
