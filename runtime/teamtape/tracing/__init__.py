"""OpenTelemetry spans, derived from the tape."""
