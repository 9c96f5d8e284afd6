"""The data pass: chunks, back ends and assignment."""
