"""Say what vitops.patch would serve in a checkpoint, and why any part would not be. It needs no weights."""

import warnings
from argparse import ArgumentParser, Namespace

import vitops
from vitops.cli.describe.configs import read_config
from vitops.cli.describe.skeleton import build_without_weights
from vitops.cli.output import plain_console


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder with config.json")


def run(arguments: Namespace) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The account repeats ours, and the rest are about weights that are not there.
        model = build_without_weights(arguments.model, read_config(arguments.model))
        from vitops.integrations.blocks.stacks import find_stacks

        try:
            vitops.patch(model)
        except ValueError as error:
            verdict, lines = "which vitops.patch would refuse", [str(error)]
        else:
            verdict = "as vitops.patch would leave it"
            paths = {module: path for path, module in model.named_modules()}
            decoders = [paths[each.container] for each in find_stacks(model) if each.is_decoder]
            lines = [vitops.describe(model), *(f"{path}: a decoder, which is left alone" for path in decoders)]
    heading = f"{type(model).__name__} from {arguments.model}, {verdict}:"
    plain_console().print(heading, *lines, sep="\n", soft_wrap=True)
    return 0
