"""What lies behind a risk: evidence, sensitivity, influence, forecasts and comparisons."""
