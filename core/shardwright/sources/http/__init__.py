"""The download of byte ranges over HTTP."""
