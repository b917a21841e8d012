"""From a user's transform to a program: what is known of each step, and how it applies to each kind of field."""
