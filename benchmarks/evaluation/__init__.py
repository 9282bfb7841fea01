"""How exact the pooled figures are, and how often their intervals hold the truth."""
