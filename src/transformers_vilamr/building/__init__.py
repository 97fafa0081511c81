"""Making a ViLaMR from pretrained parts."""
