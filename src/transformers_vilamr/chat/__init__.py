"""From a record to chat messages and token ids, and from a reply to its answer."""
