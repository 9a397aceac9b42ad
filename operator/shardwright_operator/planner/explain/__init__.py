"""Explaining to users why nothing fits, and what to know about a plan."""
