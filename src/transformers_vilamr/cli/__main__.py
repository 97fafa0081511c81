"""For `accelerate launch -m transformers_vilamr.cli`."""

from . import main

main()
