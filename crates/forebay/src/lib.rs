//! A message consumer that encrypts every message to disk before it acknowledges it.
