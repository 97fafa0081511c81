"""The parts of `convert_research_checkpoint.py`. "The fork" is the LLaVA fork of the ViLaMR authors."""
