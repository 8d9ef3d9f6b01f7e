"""The tuning table, the plan that a call gets in view of it, and the search that fills it."""
