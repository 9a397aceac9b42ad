"""Downloading byte ranges over HTTP."""
