"""The records that describe an operation, each with its formula in plain torch."""
