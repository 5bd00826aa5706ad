"""`Images`, and the decoding and batch transforms that go with it."""
