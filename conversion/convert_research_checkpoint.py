"""Convert a checkpoint of the ViLaMR authors' LLaVA fork into a self-contained Transformers checkpoint."""

import argparse
import signal
import sys


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="folder or Hub id of a full model, a Stage I connector or a LoRA adapter")
    parser.add_argument("--output", required=True, metavar="DIR", help="a new folder")
    parser.add_argument("--language-model", metavar="LM", help="the base of a Stage I connector or a LoRA adapter")
    parser.add_argument("--vision-tower", metavar="V", help="the CLIP (default: the one that the checkpoint names)")
    parser.add_argument("--conv-tower", metavar="C", help="the timm ConvNeXt (default: the paper's ConvNeXt-XXL)")
    args = parser.parse_args()

    # Imported late, so that `--help` does not wait for PyTorch.
    from research_checkpoint.convert import convert

    from transformers_vilamr.errors import InputError

    # Unwinding removes the unfinished output, which the default action would leave behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        report = convert(**vars(args))
    except (InputError, OSError) as error:
        sys.exit(f"Error: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)

    for source, tensors in report.items():
        print(f"{source}: {len(tensors['used'])} tensors used, {len(tensors['unused'])} unused")
    print(f"Saved to {args.output}. Its conversion_report.json lists every tensor.")


if __name__ == "__main__":
    main()
