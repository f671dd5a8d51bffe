"""The conformance cases, with their input generators."""
