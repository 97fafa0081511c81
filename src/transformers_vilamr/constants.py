"""Values that the commands show in their help, which must not wait for torch."""

DEFAULT_DONOR = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_CONV_TOWER = "timm/convnext_tiny.fb_in22k_ft_in1k"
