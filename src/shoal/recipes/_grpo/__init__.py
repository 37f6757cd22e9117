"""`shoal grpo`. Start at `algorithm`, which workers run; `sampling` and `scoring` are the other stages."""
