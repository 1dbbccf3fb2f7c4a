"""Budgets, rates and pauses, which all workers share."""
