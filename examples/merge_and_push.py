"""
Merge a LoRA adapter into its base, and push the self-contained model to the Hub. Log in first: `hf auth login`.

    python examples/merge_and_push.py outputs/trl-lora/adapter YOUR_NAME/vilamr-dots [--public]
"""

import argparse

from peft import PeftConfig, PeftModel
from transformers import AutoModel, AutoProcessor

import transformers_vilamr  # noqa: F401  Registers the Auto classes.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("adapter", help="The folder or Hub id of an adapter with its processor, as a trainer saves it.")
    parser.add_argument("repo_id", help="Where to push.")
    parser.add_argument("--public", action="store_true", help="A new repository is private without this.")
    args = parser.parse_args()

    base_name = PeftConfig.from_pretrained(args.adapter).base_model_name_or_path
    if not base_name:
        parser.error("the adapter names no base. Save a fresh graft, and tune the saved model.")
    processor = AutoProcessor.from_pretrained(args.adapter)
    # By default PEFT only warns about weights that do not fit, and would merge without them.
    model = PeftModel.from_pretrained(AutoModel.from_pretrained(base_name), args.adapter, strict_adapter_check="error")

    model.merge_and_unload().push_to_hub(args.repo_id, private=not args.public)
    commit = processor.push_to_hub(args.repo_id)
    print(f"Pushed to {commit.repo_url}")


if __name__ == "__main__":
    main()
