"""Values that the commands show in their help, which must not wait for torch."""

DEFAULT_DONOR = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_CONV_TOWER = "timm/convnext_tiny.fb_in22k_ft_in1k"
# SmolVLM has position tokens for a grid of 6 by 6.
MAX_TILES = 36
