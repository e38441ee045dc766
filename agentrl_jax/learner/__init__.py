"""The prefix forest, the update step and scoring passes."""
