"""Running rebuilt calls: `correctness/` judges, `timers/` times, and `replay/` drives both."""
