"""An engine that is bound to a model, and the order of its step."""
