"""Programs to cost or to measure: models by name, the zoo and the samplers of single ops."""
