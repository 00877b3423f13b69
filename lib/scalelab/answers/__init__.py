"""What the tools share: an answer that is text, JSON, a file and a page."""
