"""An output folder's lock, manifest and journal, and the fingerprints that tell whether a run can resume."""
