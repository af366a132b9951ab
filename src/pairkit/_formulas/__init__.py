"""What there is to compute: measures, kernel terms and sinks, each with its formula in plain torch."""
