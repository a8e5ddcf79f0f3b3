"""GRPO: training a chat model against rewards that a program computes."""
